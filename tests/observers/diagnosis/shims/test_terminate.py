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


THROWER = """
#include <stdexcept>
#include <thread>
extern "C" void work() { std::thread([] { throw std::runtime_error("bad sample"); }).join(); }
"""


def test_a_rank_whose_gil_is_kept_aborts_all_the_same_and_in_its_own_words(cli):
    cli.run("-shared", "-fPIC", "-o", "thrower.so", cli.write(THROWER, "thrower.cpp"), command=["g++"]).ok()
    source = """
        import ctypes, resource, torch.distributed as dist
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank():
            ctypes.PyDLL("./thrower.so").work()
        dist.barrier()
    """
    result = cli.run("-n", 2, cli.write(source))
    assert result.returncode == 134 and "was killed by SIGABRT: bad sample" in result.stderr, result
