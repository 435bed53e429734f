"""All that a front door imports of the driver. It writes a JobSpec, and runs that on a RankPool.

    with RankPool() as pool:
        outcome = pool.run(JobSpec(program, options, plan, preload, observers))

Importing this is quick, so that a local agent can boot while the rest of the driver loads. The names that
need that rest are loaded when they are first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from rankrun._driver.pool import RankPool

__all__ = [
    "Job",
    "JobEnded",
    "JobSpec",
    "JobView",
    "LineMerger",
    "Logs",
    "Observer",
    "Outcome",
    "OutputSink",
    "RankCommand",
    "RankEvent",
    "RankPool",
    "Stopping",
]

_LATE = {"Job": "job", "LineMerger": "output.lines", "Logs": "output.logs"}
_LATE |= dict.fromkeys(["JobSpec", "Outcome", "OutputSink", "RankCommand", "RankEvent"], "spec")
_LATE |= dict.fromkeys(["JobEnded", "JobView", "Observer", "Stopping"], "observing")

if TYPE_CHECKING:
    from rankrun._driver.job import Job
    from rankrun._driver.observing import JobEnded, JobView, Observer, Stopping
    from rankrun._driver.output.lines import LineMerger
    from rankrun._driver.output.logs import Logs
    from rankrun._driver.spec import JobSpec, Outcome, OutputSink, RankCommand, RankEvent
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"rankrun._driver.{_LATE[name]}"), name)
