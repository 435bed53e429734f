"""One Launcher whose imports stay warm, among threads and interrupts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rankrun
from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.job import Job


def test_threads_take_turns():
    with rankrun.Launcher(2, backend=None, timeout=60) as launcher, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: launcher.run(abs, -n), range(4))) == [[n, n] for n in range(4)]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("owner", "step"), [(AgentPool, "reach"), (threading.Thread, "start"), (Job, "begin")]
)
def test_ctrl_c_as_a_call_starts_leaves_the_launcher_usable(monkeypatch, owner, step, after):
    real = getattr(owner, step)

    def interrupted(*args):
        monkeypatch.undo()
        if after:
            real(*args)
        raise KeyboardInterrupt

    with rankrun.Launcher(2, backend=None, timeout=60) as launcher:
        monkeypatch.setattr(owner, step, interrupted)
        with pytest.raises(KeyboardInterrupt):
            launcher.run(abs, -1)
        assert launcher.run(abs, -2) == [2, 2]
