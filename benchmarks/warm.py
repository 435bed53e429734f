"""What a warm start saves real programs, beside torchrun on 4 ranks.

The programs take a few steps, so their cost is nearly all start and exit. rankrun keeps what it learns of a
program in XDG_STATE_HOME, so each sample is a first run with an empty one, and then a second run.
"""

import functools
import json
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import RANKRUN, ROOT, TORCHRUN, Failed, Mismatch, Row, timed
from benchmarks.process_tree import adopting_orphans, cost
from benchmarks.tests import FRESH, cost_of_a_test

RANKS = 4
_TORCHRUN = [*TORCHRUN, "--log-dir", "peer-logs"]


class Program(NamedTuple):
    name: str
    script: str  # in programs/. It has a LEARNING_RATE, and each rank prints "result RANK VALUE;"
    args: str
    cpu_ratio: float  # the target for its second run
    kept_wall_ratio: float | None = None  # the target after an edit, with --keep-warm


PROGRAMS = [
    Program("Trainer with a data set", "trainer_dataset.py", "samples.jsonl", 4, 10),
    Program("Hydra DDP script", "hydra_ddp.py", "+steps=4", 4),
    Program("DDP script that sets PYTORCH_ALLOC_CONF", "alloc_conf_ddp.py", "", 4),
    Program(
        "LightningCLI",
        "lightning_cli.py",
        f"fit --trainer.accelerator cpu --trainer.strategy ddp --trainer.devices {RANKS}"
        " --trainer.max_steps 4 --trainer.logger false --trainer.enable_checkpointing false",
        3,
        10,
    ),
]


def rows(bench):
    samples = (json.dumps({"text": f"{number} squared is {number**2}"}) for number in range(256))
    (bench.folder / "samples.jsonl").write_text("\n".join(samples))
    for program in PROGRAMS:
        yield from _program_rows(program, bench.folder)

    def beside_torchrun(name, words, **settings):
        ours, peer = (
            functools.partial(timed, [*launcher, "--nproc-per-node", RANKS, *words], cwd=bench.folder)
            for launcher in (RANKRUN, _TORCHRUN)
        )
        return Row(name, ours, peer, "torchrun", **settings)

    one_step = [ROOT / "examples/train_ddp.py", "--steps", 1]
    yield beside_torchrun("One-step DDP script, 4 ranks, start to exit", one_step, ratio=3.5)
    yield beside_torchrun("--no-python true, 4 ranks", ["--no-python", "true"], ratio=15, runs=20)
    count = 2 if bench.quick else 20
    yield Row(
        "One more test, 2 fresh ranks, with torchmetrics imported",
        ours=lambda: cost_of_a_test(bench.folder, f"import torchmetrics\n{FRESH}", count),
        peer=lambda: cost_of_a_test(bench.folder, FRESH, count),
        peer_name="without",
        ratio=0.5,
        runs=3,
        warm_up=False,
    )


def _program_rows(program, folder):
    """Each run serves several rows, since torchrun takes up to half a minute for one."""
    runs = _Runs(program, folder)
    cases = [
        ("first run", lambda version: runs.plain(version)[0], 0, None, None),
        ("second run", lambda version: runs.plain(version)[1], 0, program.cpu_ratio, None),
    ]
    if target := program.kept_wall_ratio:
        cases += [
            ("--keep-warm, first run", lambda version: runs.kept(version)[0], 0, None, None),
            ("--keep-warm, after an edit", lambda version: runs.kept(version - 1)[1], 1, None, target),
        ]
    for case, run, first_version, cpu_ratio, wall_ratio in cases:
        for figure, ratio in (("CPU", cpu_ratio), ("wall", wall_ratio)):
            ours, peer = (runs.sampler(side, figure.lower(), first_version) for side in (run, runs.peer))
            name = f"{program.name}, {case}: {figure}"
            yield Row(name, ours, peer, "torchrun", ratio=ratio, runs=3, warm_up=False)


class _Runs:
    """Runs numbered versions of a program, each once for each way to launch it.

    The versions differ in their learning rate, so a run of stale code gives another result than torchrun's.
    """

    def __init__(self, program, folder):
        self._program, self._folder = program, folder
        self._results = {}
        self.peer, self.plain, self.kept = map(functools.cache, (self._peer, self._plain, self._kept))

    def sampler(self, run, figure, first_version):
        """Returns a function that gives a figure of `run` for one version after another."""
        version = first_version

        def sample():
            nonlocal version
            measured = run(version)
            self._compare(version, measured.output)
            version += 1
            return getattr(measured, figure)

        return sample

    def _peer(self, version):
        with adopting_orphans():
            return self._run(_TORCHRUN, version, self._new_environment())

    def _plain(self, version):
        env = self._new_environment()
        with adopting_orphans():
            return [self._run(RANKRUN, version, env) for _ in range(2)]

    def _kept(self, version):
        """The second run is of the next version."""
        env, launcher = self._new_environment(), [*RANKRUN, "--keep-warm", 300]
        with adopting_orphans():
            try:
                return [self._run(launcher, each, env, keeps=True) for each in (version, version + 1)]
            finally:
                cost([*RANKRUN, "stop"], env=env)

    def _new_environment(self):
        return os.environ | {
            "XDG_STATE_HOME": tempfile.mkdtemp(prefix="state-", dir=self._folder.parent),
            "HF_HOME": str(self._folder.parent / "huggingface"),
            "HF_HUB_OFFLINE": "1",
        }

    def _run(self, launcher, version, env, keeps=False):
        original = Path(__file__).with_name("programs") / self._program.script
        source = re.sub(r"(?m)^LEARNING_RATE = .*", rf"\g<0> * {version + 1}", original.read_text())
        script = self._folder / original.name
        if not script.exists() or script.read_text() != source:
            script.write_text(source)
        argv = [*launcher, "--nproc-per-node", RANKS, script.name, *self._program.args.split()]
        measured = cost(argv, keeps=keeps, cwd=self._folder, env=env)
        if len(_results_in(measured.output)) != RANKS:
            raise Failed(f"not every rank gave a result:\n{measured.output[-2000:]}")
        return measured

    def _compare(self, version, output):
        results = _results_in(output)
        if results != self._results.setdefault(version, results):
            raise Mismatch(f"two runs of one program gave {self._results[version]} and {results}")


def _results_in(output):
    """Under torchrun the ranks' lines may run together."""
    return dict(sorted(re.findall(r"result (\d+) (\S+?);", output)))
