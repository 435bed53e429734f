"""Run a script, a function or a test on N ranks, and get every result or the true cause of the failure.

PYTEST_DONT_REWRITE: ranks import this package before pytest starts.
"""

# Every helper process imports this file, so the public names are loaded when first used.
_HOMES = {
    "JobFailed": "_report",
    "Launcher": "_launcher.launcher",
    "Placement": "_environ.placement",
    "Report": "_report",
    "__version__": "_version",
    "current": "_environ.placement",
    "init": "_rank.group",
    "patience": "_rank.patience",
    "preempted": "_rank.preemption",
}
__all__ = ["JobFailed", "Launcher", "Placement", "Report", "current", "init", "patience", "preempted"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankrun import testing as testing
    from rankrun._environ.placement import Placement, current
    from rankrun._launcher.launcher import Launcher
    from rankrun._rank.group import init
    from rankrun._rank.patience import patience
    from rankrun._rank.preemption import preempted
    from rankrun._report import JobFailed, Report
    from rankrun._version import __version__ as __version__
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("testing", "compat"):
            return import_module(f"rankrun.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rankrun' has no attribute {name!r}")
        from rankrun._lazy import importing

        with importing():
            value = globals()[name] = getattr(import_module(f"rankrun.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "compat", "testing"]


del TYPE_CHECKING
