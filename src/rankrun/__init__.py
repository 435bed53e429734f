"""Run a script, a function or a test on N ranks, and get every result or the true cause of the failure.

PYTEST_DONT_REWRITE: ranks import this package before pytest starts.
"""

import sys

if sys.version_info >= (3, 15) and sys.get_lazy_imports() == "all":
    from rankrun._base import lazy

    lazy.keep_own_imports_eager()
    del lazy

# Every helper process imports this file, so the public names are loaded when first used.
_HOMES = {
    "JobFailed": "_model.report",
    "Launcher": "_launcher.launcher",
    "Placement": "_environ.placement",
    "Report": "_model.report",
    "__version__": "_base.version",
    "current": "_environ.placement",
    "init": "_rank.group",
    "patience": "_observers.diagnosis.patience",
    "preempted": "_observers.preemption.rank",
}
__all__ = ["JobFailed", "Launcher", "Placement", "Report", "current", "init", "patience", "preempted"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankrun import testing as testing
    from rankrun._base.version import __version__ as __version__
    from rankrun._environ.placement import Placement, current
    from rankrun._launcher.launcher import Launcher
    from rankrun._model.report import JobFailed, Report
    from rankrun._observers.diagnosis.patience import patience
    from rankrun._observers.preemption.rank import preempted
    from rankrun._rank.group import init
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("testing", "compat"):
            return import_module(f"rankrun.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rankrun' has no attribute {name!r}")
        from rankrun._base.lazy import importing

        with importing():
            value = globals()[name] = getattr(import_module(f"rankrun.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "compat", "testing"]


del TYPE_CHECKING, sys
