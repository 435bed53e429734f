"""torch still aborts a process that finalizes while a thread is in its code, and the shim still averts it."""

import signal
import sys

import pytest

pytestmark = pytest.mark.torch

# The thread waits in torch until Python's last step lets it go, and then asks for the GIL.
LATE_THREAD = """
import ctypes, functools, os, resource, sys, threading
from rankrun._rank import threads
from rankrun._rank.shims import python_exit, torch_exit

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
store = dist.HashStore()
thread = threading.Thread(target=store.wait, args=(["go"],), daemon=True)
thread.start()
until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "run")
until(lambda: threads.thread(thread.native_id).state == threads.TIMED)
python_exit.call_last(functools.partial(store.set, "go", ""), functools.partial(ctypes.CDLL(None).sleep, 1))
assert torch_exit.is_loaded()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13, 8), reason="Python itself lets such a thread sleep")
def test_without_the_shim_a_late_thread_aborts_the_process(plain_torch):
    plain_torch.check(LATE_THREAD + "sys.exit()", status=-signal.SIGABRT)


@pytest.mark.slow
def test_with_the_shim_it_sleeps(plain_torch):
    plain_torch.check(LATE_THREAD + "torch_exit.let_aborting_threads_sleep(); sys.exit()")


def test_torch_can_tell_whether_a_gpu_has_a_context(plain_torch):
    """A CPU build lacks the function, but has the compiler's list of all that a CUDA build has."""
    plain_torch.check("""
        from rankrun._rank.shims import torch_exit

        if torch.cuda.is_available():
            assert not torch_exit.has_used_gpu(0)
            torch.ones(1, device="cuda:0")
            assert torch_exit.has_used_gpu(0)
        else:
            with open(f"{torch.__path__[0]}/_dynamo/trace_rules.py", encoding="utf-8") as rules:
                assert '"torch._C._cuda_hasPrimaryContext"' in rules.read()
    """)
