"""Checks the arguments of `ranks`, which the marker and the decorator have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds, is_whole
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.options import FAULTS
from rankrun._model.plan import MAX_RANKS

DEFAULT_TIMEOUT = 60.0


class RanksSettings(NamedTuple):
    """The arguments of `ranks`, for one count of ranks."""

    n: int
    backend: str | None = "auto"
    timeout: float | None = None
    gpus: int | None = None
    reuse: bool | Literal["session"] = False
    framework: str = "torch"
    inject: tuple[str, ...] = ()


def read_settings(counts: Sequence[Any], keywords: Mapping[str, Any]) -> list[RanksSettings]:
    """Returns one RanksSettings for each count. Raises UsageError."""
    known = RanksSettings._fields[1:]
    if unknown := [name for name in keywords if name not in known]:
        raise UsageError(
            f"ranks() has no keyword {unknown[0]!r}. It takes counts, then any of {', '.join(known)}."
        )
    if not counts:
        raise UsageError("ranks() needs a count of ranks, such as ranks(2) or ranks(1, 2, 4).")
    for count in counts:
        if not is_whole(count) or not 1 <= count <= MAX_RANKS:
            raise UsageError(
                f"ranks() takes whole numbers from 1, not {count!r}. Write ranks(2), or ranks(1, 2, 4)."
            )
    given = RanksSettings(counts[0], **keywords)
    backend, timeout, gpus, reuse, framework, inject = given[1:]
    for name, good, wanted in (
        ("backend", backend is None or (isinstance(backend, str) and backend), "a backend's name or None"),
        ("timeout", timeout is None or is_seconds(timeout), "a number of seconds above 0"),
        ("gpus", gpus is None or (is_whole(gpus) and gpus >= 0), "a whole number, 0 or more"),
        ("reuse", isinstance(reuse, bool) or reuse == "session", "True, False or 'session'"),
        ("framework", framework in list(FRAMEWORKS), f"one of {', '.join(FRAMEWORKS)}"),
    ):
        if not good:
            raise UsageError(f"{name} in ranks() must be {wanted}, not {keywords[name]!r}.")
    inject = cast("tuple[str, ...]", FAULTS.check("inject", inject))
    if inject and reuse:
        raise UsageError("inject in ranks() needs ranks of its own. Leave out reuse.")
    return [given._replace(n=count, inject=inject) for count in dict.fromkeys(counts)]
