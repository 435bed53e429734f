"""Prints a line of JSON about a running job every few seconds, until the job ends."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

from rankrun._base.errors import StartError
from rankrun._cli.live import batch, finding
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import fail, say
from rankrun._observers.inspect import client
from rankrun._observers.inspect.requests import AskTop
from rankrun._records import registry

_PAUSE = 1.5
_RANKS_A_SECOND = 1000  # a large job is asked less often, since its driver pays for each answer
_SLURM_TIME, _EXIT_TIME = 60, 5.0


def show(given: str | None, values: dict[str, Any]) -> int:
    job = finding.with_ranks(given)
    if job.is_batch:
        return _of_batch(job)
    if not (entry := job.entry):
        return fail(f"job {job.id} {job.whereabouts()}")
    has_shown = False
    while entry in registry.entries():
        try:
            answer = client.ask(entry, AskTop())
        except client.Silent:
            if entry not in registry.entries():
                break
            answer = {"silent": True, "ranks": []}
        say(
            json.dumps(
                answer | {"id": entry.id, "command": entry.command, "seconds": time.time() - entry.started}
            )
        )
        has_shown = True
        time.sleep(max(_PAUSE, len(answer["ranks"]) / _RANKS_A_SECOND))
    return 0 if has_shown else fail(f"job {entry.id} has ended.")


def _of_batch(job: FoundJob) -> int:
    """Runs the feed as one step, however long it is watched."""
    if not (state := batch.state_of_one(job)):
        return fail(f"job {job.name} has ended.")
    if not (step := batch.step_beside(job, ["top", "--feed"], _SLURM_TIME)):
        return fail(f"job {job.name} has no ranks now. Its state in Slurm is {state}.")
    argv, env = step
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the step is ended too
    with tempfile.TemporaryFile() as complaints:
        try:
            srun = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=complaints)
        except OSError as error:
            raise StartError(f"cannot run srun ({error.strerror}).") from None
        has_shown = False
        try:
            for line in srun.stdout or ():
                if line.startswith(b"{") and line.endswith(b"\n"):  # a site's prolog may print too
                    say(json.dumps(json.loads(line) | {"id": job.name}))
                    has_shown = True
            srun.wait()
        finally:
            srun.terminate()  # it ends its step
            try:
                srun.wait(_EXIT_TIME)
            except subprocess.TimeoutExpired:
                srun.kill()
        # Slurm kills the step as the job ends.
        if has_shown and not (srun.returncode and job.running_on() and batch.state_of(job) == "running"):
            return 0
        complaints.seek(0)
        return fail(batch.own_words(complaints.read().decode(errors="replace")).removeprefix("rankrun: "))
