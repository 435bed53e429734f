"""A last word before an uncaught C++ exception aborts the process."""

import signal

import pytest

pytestmark = pytest.mark.torch

SET_UP = """
        import ctypes, os, resource
        from rankrun._observers.diagnosis.shims.terminate import LastWord

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        terminate = ctypes.CDLL(torch._C.__file__)._ZSt9terminatev
"""


def test_it_is_spoken_on_the_way_to_the_abort(plain_torch):
    plain_torch.check(SET_UP + "        LastWord(lambda: os._exit(7))\n        terminate()", status=7)


@pytest.mark.parametrize("speak", ["lambda: None", "lambda: 1 / 0"])
def test_the_process_aborts_whatever_becomes_of_it(plain_torch, speak):
    plain_torch.check(SET_UP + f"        LastWord({speak})\n        terminate()", status=-signal.SIGABRT)


def test_one_that_is_withdrawn_is_not_spoken(plain_torch):
    source = "        LastWord(lambda: os._exit(7)).withdraw()\n        terminate()"
    plain_torch.check(SET_UP + source, status=-signal.SIGABRT)


def test_a_forked_child_has_none(plain_torch):
    source = """
        LastWord(lambda: os._exit(7))
        if os.fork() == 0:
            terminate()
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -6
    """
    plain_torch.check(SET_UP + source)
