"""Ranks that native code aborts. NCCL's texts have the shape that torch's ProcessGroupNCCL.cpp gives them."""

import signal

import pytest

from rankrun._agent.last_words import bad_end
from rankrun._driver import evidence
from rankrun._model.symptoms import LOST, TIMEOUT, symptom_of
from rankrun._wire.messages import Exited

GROUP = "[PG ID 0 PG GUID 0(default_pg) Rank RANK] "
BACKTRACE = "Exception raised from run at ProcessGroupNCCL.cpp:2 (most recent call first):\n" + "".join(
    f"frame #{n}: c10d::ProcessGroupNCCL::run() + 0x1 (0x7fRANK in /{'env/' * 60}libtorch_cuda.so)\n"
    for n in range(12)
)
TIMED_OUT = (
    "[Rank RANK] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE, "
    "NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600017 milliseconds before timing out."
)
SYSTEM_ERROR = "NCCL error: unhandled system error, NCCL version 2.21.5\nLast error:\n"
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


def log(level, text):
    return f"[rankRANK]:[{level}710 18:08:32.70746 ProcessGroupNCCL.cpp:1725] {GROUP}{text}\n"


def watchdog(error):
    text = f"Process group watchdog thread terminated with exception: {error}\n{BACKTRACE}\n"
    opening = "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    return f"{log('E', text)}{opening}  what():  {GROUP}{text}{BACKTRACE}\n"


def monitor(reason):
    return log("F", f"Terminating the process after attempting to dump debug info, due to {reason}.")


def newer(reason):
    """The backend that is torch's NCCL from 2.15 on logs its reason, and throws nothing."""
    line = f"[TC][rank=RANK][name=0] Aborting process on rank RANK due to {reason}"
    return f"[rankRANK]:[E710 18:08:32.70746 ProcessGroupNCCL.cpp:512] {line}\n"


STORE_GONE = log("W", 'Failed to check the "should dump" flag on TCPStore, with error: Broken pipe')


def aborted(stderr):
    return evidence.of_exit(bad_end(1, -signal.SIGABRT, stderr.replace("RANK", "1"), bool, 0))


@pytest.mark.parametrize(
    ("stderr", "symptom"),
    [
        (watchdog(TIMED_OUT), TIMEOUT),
        (STORE_GONE + watchdog(TIMED_OUT) + STORE_GONE, TIMEOUT),
        (STORE_GONE + monitor("collective timeout or exception"), TIMEOUT),
        (monitor("ProcessGroupNCCL watchdog hang"), TIMEOUT),
        (watchdog("NCCL error: remote process exited or there was a network error"), LOST),
        (watchdog(SYSTEM_ERROR + "socketProgress: Connection closed by remote peer node2<4711>"), LOST),
        (watchdog(SYSTEM_ERROR + "socketStartConnect: failed : Software caused connection abort"), LOST),
        (watchdog(SYSTEM_ERROR + "NET/OFI Request 0x7f completed with error. RC: 5"), LOST),
        (watchdog(SYSTEM_ERROR + "Error while creating shared memory segment /dev/shm/nccl-x"), ""),
        (STORE_GONE + watchdog(ILLEGAL_ACCESS) + STORE_GONE, ""),
        (watchdog("CUDA error: the launch timed out and was terminated"), ""),
        (STORE_GONE + "free(): invalid pointer\n", ""),
        (newer("timeout - timeout watchdog detected operation timeout"), TIMEOUT),
        (newer("error - nccl hit async error: remote process exited or there was a network error"), LOST),
    ],
    ids=range(14),
)
def test_only_a_peers_doing_is_a_symptom(stderr, symptom):
    failure = aborted(stderr)
    assert failure.symptom == symptom
    assert failure.traceback and "frame #" not in failure.traceback


def test_an_aborted_communicator_is_what_aborted_it():
    text = "DistBackendError: NCCL communicator was aborted on rank 1. "
    assert symptom_of(text) == LOST
    assert symptom_of(f"{text}Original reason for failure was: {TIMED_OUT}") == TIMEOUT


def test_a_kernels_assertion_stays_with_the_error_that_it_caused():
    kernel = "Loss.cu:250: nll_loss: block: [0,0,0], thread: [7,0,0] Assertion `t < n_classes` failed.\n"
    failure = aborted(kernel * 300 + watchdog("CUDA error: device-side assert triggered"))
    assert failure.traceback.startswith("Loss.cu:250: nll_loss: Assertion `t < n_classes` failed.\n")
    assert not evidence.may_be_a_consequence(failure)


def abort_three_of_four(cli, words):
    source = f"""
    import os, sys, time
    rank = os.environ["RANK"]
    open(f"arrived-{{rank}}", "w").close()
    while not all(os.path.exists(f"arrived-{{one}}") for one in range(4)):
        time.sleep(0.01)
    if rank == "2":
        time.sleep(600)
    print({words!r}.replace("RANK", rank), file=sys.stderr)
    os.abort()
    """
    result = cli.run("-n", 4, "--log-dir=logs", cli.write(source))
    [cause] = cli.report()["causes"]
    return cause, result.stderr[result.stderr.rindex("rankrun: job") :]


def test_the_watchdogs_time_out_blames_the_rank_that_never_came(cli):
    cause, screen = abort_three_of_four(cli, watchdog(TIMED_OUT))
    assert (cause["kind"], cause["ranks"]) == ("hang", [2])
    assert "script.py:7" in screen and "OpType=ALLREDUCE" in screen and "frame #" not in screen


def test_a_cuda_error_that_the_watchdog_meets_is_one_cause_with_its_text(cli):
    cause, screen = abort_three_of_four(cli, watchdog(ILLEGAL_ACCESS))
    assert (cause["kind"], cause["ranks"]) == ("signal", [0, 1, 3])
    assert screen.splitlines()[0].endswith(f"were killed by SIGABRT: {ILLEGAL_ACCESS}")


def test_gloos_own_abort_shows_its_words():
    words = "[enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 640 vs 512"
    failure = aborted(
        f"terminate called after throwing an instance of 'gloo::EnforceNotMet'\n  what():  {words}\n"
    )
    assert (failure.message, failure.symptom) == (f"was killed by SIGABRT: {words}", "")


def test_a_killed_rank_is_shown_with_its_memory_and_a_next_step(cli):
    source = """
    import os
    ballast = b"x" * (200 << 20)
    os.kill(os.getpid(), 9)
    """
    result = cli.run("-n", 1, cli.write(source))
    size, unit = result.stderr.partition("Rank 0's peak use of main memory was ")[2].split()[:2]
    assert 200 < int(size) < 300 and unit == "MiB," and "`dmesg`" in result.stderr, result


def test_a_shortage_of_memory_has_its_own_cure():
    failure = evidence.of_exit(Exited(1, None, signal.SIGKILL, out_of_memory=True, memory=3 << 30))
    assert "3.0 GiB" in failure.traceback and "give the job more memory" in failure.traceback
