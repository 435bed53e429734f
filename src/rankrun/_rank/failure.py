"""Turns an exception into what the driver needs to know of it: its text, and whether it is only a symptom.

A rank imports this only when it fails, since the traceback module is slow to load.
"""

import traceback

from rankrun._model import stacks
from rankrun._model.symptoms import symptom_of
from rankrun._rank.first_error import chain
from rankrun._rank.first_error import is_propagating as is_propagating
from rankrun._rank.shims import c10d
from rankrun._wire.rank_messages import Failed

_LONGEST_MESSAGE = 8 << 10
_LONGEST_TRACEBACK = 64 << 10


def exit_code(error: BaseException) -> int:
    """Returns the status with which Python ends on this uncaught exception."""
    if not isinstance(error, SystemExit):
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None:
        return 0
    return error.code & 0xFF if isinstance(error.code, int) else 1


def describe(rank: int, error: BaseException) -> Failed:
    code = exit_code(error)
    kind, message = "exception", _summary(error)
    if isinstance(error, SystemExit):
        words = "" if error.code is None or isinstance(error.code, int) else f": {error.code}"
        kind, message = "exit", f"exited with code {code}{words}"
    symptom, displaced, partners = _symptom(error)
    message, text = _clip(message, _LONGEST_MESSAGE), _clip(_traceback(error), _LONGEST_TRACEBACK)
    return Failed(rank, kind, code, message, text, symptom, displaced, partners)


def _symptom(error: BaseException) -> tuple[str, bool, list[list[int]] | None]:
    """Returns the symptom, whether it displaced an earlier error, and the ranks that its call dealt with.

    It searches the chain, oldest first, since programs wrap errors, and clean-up code meets new ones.
    """
    for index, link in enumerate(reversed(list(chain(error)))):
        if isinstance(link, RuntimeError) and (symptom := symptom_of(_summary(link))):
            return symptom, index > 0, _partners(link)
    return "", False, None


def _partners(error: BaseException) -> list[list[int]] | None:
    try:
        innermost, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        return c10d.partners_in(innermost)
    except Exception:  # the group has been destroyed since, or this is another version of torch
        return None


def _summary(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<unprintable>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _traceback(error: BaseException) -> str:
    """Formats the whole chain without rankrun's frames."""
    whole = traceback.TracebackException.from_exception(error)
    parts = [whole]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not stacks.is_ours(frame.filename)]
        parts += [link for link in (part.__cause__, part.__context__) if link is not None]
    return "".join(whole.format())


def _clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters left out ...] {text[-limit // 2 :]}"
