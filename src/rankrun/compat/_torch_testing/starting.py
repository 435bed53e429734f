"""Starts the jobs of all tests from one template, which may load while this process still imports torch."""

import atexit
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rankrun._base.errors import StartError, UsageError, working_folder
from rankrun._driver.api import RankPool
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._plan.cold import why_cold

if TYPE_CHECKING:
    from rankrun._driver.api import Job, Observer

_ENTRIES = "rankrun.compat._torch_testing.rank"
# Each rank imports the adapter along with the test's module, and so all that starts a job.
_MODULES = [_ENTRIES, "rankrun.compat.torch_testing", "encodings.idna"]
_GRACE = 2.0  # torch's harness gives none

_pool = RankPool()
_early: "dict[int, Job]" = {}  # by the pid that has started it, since a forked child cannot wait for that
atexit.register(_pool.close)


def start_template() -> None:
    """Has the template import torch's harness from now on, unless this process is a rank or a worker."""
    process = sys.modules.get("multiprocessing.process")
    is_child = "rankrun._rank.main" in sys.modules or (
        process and process.current_process().name != "MainProcess"
    )
    if not is_child and sys.platform == "linux":
        with suppress(UsageError, StartError):  # the first test meets it again
            _early[os.getpid()] = start(1, "do_nothing")


def start(size: int, entry: str, scouted: str = "", *own: "Observer", **fields: Any) -> "Job":
    """Starts ranks at a function of rank.py. `scouted` is for `rehearse`, and `fields` for the JobSpec."""
    from rankrun._driver.api import JobSpec
    from rankrun._observers.standard import standard_observers
    from rankrun._plan.layout import make_plan
    from rankrun._plan.options import checked

    if early := _early.pop(os.getpid(), None):
        early.wait()
    options = checked(Options(n=size, grace=_GRACE, leftovers="kill"))
    program = Program.entry(f"{_ENTRIES}:{entry}")._replace(meets_by_file=True)
    name = f"{working_folder()} {sys.argv[:1]}"
    preload = PreloadPlan(name, _MODULES, f"{_ENTRIES}:rehearse", data=scouted, judges_variables=True)
    spec = JobSpec(
        program,
        options,
        make_plan(options, os.environ, stay_local=True),
        None if why_cold(program, options) else preload,
        [*standard_observers(), *own],
        outlives_ranks=True,
        keep_template=True,
        keep_logs=False,
        environ=dict(os.environ),
        as_children=True,
        is_test=True,
        **fields,
    )
    return _pool.start(spec)
