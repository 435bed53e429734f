"""The one table of faults. Each row must get the same verdict warm, cold and on every transport.

@pytest.mark.parametrize("fault", faults.params())
def test_fault(cli, fault):
    faults.check(cli, fault, "--hosts", "node1,node2:2", prefix=cluster.command("login", []))
"""

import re
import signal
import textwrap
from typing import NamedTuple

import pytest

RANKS = 3
CULPRIT = 1


class Fault(NamedTuple):
    name: str
    code: str  # what the faulty ranks run, while the others wait for them
    exit_code: int
    kind: str
    message: str  # a pattern, found in the cause's message
    shown: str = ""  # text that both the cause's traceback and the printed report must hold
    status: str = "failed"
    everyone: bool = False  # all ranks are faulty
    gloo: bool = False  # the others wait in a collective, and so fail too
    words: tuple[str, ...] = ()
    nccl: bool = False  # the others have enqueued a collective, and wait for its result; see nccl_jobs


_RAISE = "raise ValueError('bad batch 4217')"
_RAISED = (1, "exception", "^ValueError: bad batch 4217$", _RAISE)
_SEGFAULT = "import ctypes; ctypes.string_at(0)"
_KILL = "os.kill(os.getpid(), signal.SIGKILL)"
# Not a word about memory: there is no evidence of that.
_KILLED = (128 + signal.SIGKILL, "signal", "^(?!.*memory).*SIGKILL")
_SLOW_FINALLY = f"""
try:
    {_RAISE}
finally:
    dist.destroy_process_group()
    time.sleep(1.5)
"""

FAULTS = [
    Fault("exception", _RAISE, *_RAISED),
    Fault("exception-everywhere", _RAISE, *_RAISED, everyone=True),
    Fault("own-connection-error", "raise ConnectionResetError('no data')", 1, "exception", "no data"),
    Fault("exit-code", "sys.exit(7)", 7, "exit", "7"),
    Fault("exit-text", "sys.exit('no such shard')", 1, "exit", ""),
    Fault("hard-exit", "os._exit(9)", 9, "exit", "9"),
    Fault("segfault", _SEGFAULT, 128 + signal.SIGSEGV, "signal", "SIGSEGV", _SEGFAULT),
    Fault("abort", "os.abort()", 128 + signal.SIGABRT, "signal", "SIGABRT", "os.abort()"),
    Fault("killed", _KILL, *_KILLED),
    Fault("terminated", "signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM, "signal", "SIGTERM"),
    Fault(
        "timeout", "time.sleep(601)", 124, "hang", "", "time.sleep(601)", "timeout", words=("--timeout=4",)
    ),
    Fault("gloo-exception", _RAISE, *_RAISED, gloo=True),
    Fault("gloo-slow-finally", _SLOW_FINALLY, *_RAISED, gloo=True),
    Fault("gloo-hard-exit", "os._exit(9)", 9, "exit", "9", gloo=True),
    Fault("gloo-killed", _KILL, *_KILLED, gloo=True),
    Fault("gloo-left-early", "sys.exit(0)", 1, "left_early", "status 0", gloo=True),
]
BY_NAME = {fault.name: fault for fault in FAULTS}
# Each row once more. Those that differ only in using gloo fall together.
ON_NCCL = {
    name: fault._replace(name=name, gloo=False, nccl=True)
    for fault in FAULTS
    for name in [fault.name.removeprefix("gloo-")]
}

_START = """\
import os, resource, signal, sys, time
{imports}
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""
# The ranks meet first, so that a slow start cannot decide who is seen to fail.
_MEET = """\
os.makedirs("arrived", exist_ok=True)
open(f"arrived/{rank}", "w").close()
while len(os.listdir("arrived")) < size:
    time.sleep(0.005)
"""


def params(gloo=True):
    """The rows for `parametrize`, with or without those that need torch."""
    return [
        pytest.param(fault, id=fault.name, marks=[pytest.mark.torch] if fault.gloo else [])
        for fault in FAULTS
        if gloo or not fault.gloo
    ]


def program(fault, faulty):
    """The source of a script in which the ranks `faulty` have the fault."""
    return "".join(
        [
            _START.format(imports="import torch.distributed as dist" if fault.gloo else ""),
            "dist.init_process_group('gloo')\ndist.barrier()\n" if fault.gloo else "",
            "import torch.distributed as dist, gpu_rank\nloss = gpu_rank.join()\n" if fault.nccl else "",
            _MEET,
            f"if rank in {faulty}:\n{textwrap.indent(fault.code.strip(), '    ')}\n",
            "dist.barrier()\n" if fault.gloo else "",
            "dist.all_reduce(loss)\nloss.item()\n" if fault.nccl else "",
            "time.sleep(600)\n",
        ]
    )


def check(cli, fault, *words, ranks=RANKS, culprit=CULPRIT, **options):
    """Run the fault in a new folder, and hold the result against its row. Returns the report.

    `words` must place `ranks` ranks. `options` are those of `Runner.run`.
    """
    result = cli.run(*words, *prepare(cli, fault, ranks, culprit), **options)
    assert result.returncode == fault.exit_code, result
    verify(fault, result, cli.report(), ranks, culprit)
    return cli.report()


def prepare(cli, fault, ranks=RANKS, culprit=CULPRIT):
    """Write the script, and return the last words of the command line."""
    return ["--log-dir", "logs", *fault.words, cli.write(program(fault, _faulty(fault, ranks, culprit)))]


def verify(fault, result, report, ranks=RANKS, culprit=CULPRIT):
    assert result.returncode == fault.exit_code, result
    assert (report["format"], report["status"], report["exit_code"]) == (1, fault.status, fault.exit_code)
    assert [rank["rank"] for rank in report["ranks"]] == list(range(ranks))
    faulty, causes = _faulty(fault, ranks, culprit), report["causes"]
    if fault.status == "timeout":  # it says where every rank was
        assert sorted(rank for cause in causes for rank in cause["ranks"]) == list(range(ranks)), result
        causes = [cause for cause in causes if culprit in cause["ranks"]]
    assert [(cause["kind"], cause["ranks"]) for cause in causes] == [(fault.kind, faulty)], result
    cause = causes[0]
    assert re.search(fault.message, cause["message"]), cause
    assert fault.shown in cause["traceback"], cause
    assert cause["host"] == report["ranks"][faulty[0]]["host"]

    assert "rankrun: job " in result.stderr, result
    printed = result.stderr[result.stderr.rindex("rankrun: job ") :]
    assert len(printed.splitlines()) <= 40, printed
    assert cause["host"] in printed and fault.shown in printed, printed
    assert fault.everyone or f"rank {culprit} " in printed.lower(), printed
    assert not re.search(r'File ".*/rankrun/_', printed), printed
    assert "Logs: " in printed.splitlines()[-1], printed


def _faulty(fault, ranks, culprit):
    return list(range(ranks)) if fault.everyone else [culprit]
