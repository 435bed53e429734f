"""The examples for other libraries, whose few steps leave little but their start to measure."""

from functools import partial

from benchmarks.harness import RANKRUN, ROOT, TORCHRUN, Row, timed

PROGRAMS = {
    "Accelerate": ["hf_accelerate.py"],
    "FSDP with a checkpoint": ["fsdp_checkpoint.py", "checkpoint"],
}


def rows(bench):
    for name, (script, *args) in PROGRAMS.items():
        words = ["--nproc-per-node", 4, ROOT / "examples" / script, *args]
        yield Row(
            f"{name}, 4 ranks, start to exit",
            ours=partial(timed, [*RANKRUN, *words], cwd=bench.folder),
            peer=partial(timed, [*TORCHRUN, *words], cwd=bench.folder),
            peer_name="torchrun",
            runs=3,
        )
