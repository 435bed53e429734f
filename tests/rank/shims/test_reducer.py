"""A Reducer that frees its group still holds the GIL while it waits for gloo, unless it has the shim."""

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.slow]

# Rank 0 frees its Reducer during a collective that rank 1 joins a second late. A thread ticks meanwhile.
FREEING = """
import os, threading, time

start_group()
tensor = torch.ones(1)
if RANK == 1:
    until(lambda: os.path.exists("freeing"))
    time.sleep(1)
    dist.all_reduce(tensor)
    until(lambda: os.path.exists("freed"))
    os._exit(0)

def tick():
    while True:
        ticks.append(time.monotonic())
        time.sleep(0.005)

reducer = dist.Reducer([torch.ones(1, requires_grad=True)], [[0]], [1 << 20], dist.group.WORLD)
work = dist.all_reduce(tensor, async_op=True)
dist.destroy_process_group()
ticks = []
threading.Thread(target=tick, daemon=True).start()
open("freeing", "x").close()
began = time.monotonic()
del reducer
ended = time.monotonic()
open("freed", "x").close()
assert work.is_completed(), "the Reducer did not wait for the group's threads"
others_ran = any(began + 0.25 < moment < ended - 0.25 for moment in ticks)
"""


def test_without_the_shim_the_gil_is_held(plain_torch):
    plain_torch.skip_from((2, 14), "torch releases it there, and the shim only lists the models")
    plain_torch.check(FREEING + "assert not others_ran, 'torch has been mended, so the shim can go'", ranks=2)


def test_with_the_shim_it_is_released(plain_torch):
    patch = "from rankrun._rank.shims import older_gloo, reducer\n"
    patch += "reducer.outlive_reducers(); older_gloo.modernize()"
    plain_torch.check(patch + FREEING + "assert others_ran", ranks=2)
