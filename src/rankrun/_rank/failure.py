"""Turns an exception into what the driver needs to know of it: its text, and whether it is only a symptom.

A rank imports this only when it fails, since the traceback module is slow to load.
"""

import traceback
from collections.abc import Sequence

from rankrun._model import stacks
from rankrun._model.symptoms import symptom_of
from rankrun._rank.first_error import chain, first_error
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


def describe(rank: int, error: BaseException, interruptions: Sequence[BaseException] = ()) -> Failed:
    """Names the first error, and shows all. The status is that of the last, as under Python."""
    code, first = exit_code(error), first_error(error, interruptions)
    kind, message = "exception", _summary(first)
    if isinstance(first, SystemExit):
        words = "" if first.code is None or isinstance(first.code, int) else f": {first.code}"
        kind, message = "exit", f"exited with code {code}{words}"
    text = _traceback(error)
    if first not in interruptions and not _is_shown(first, error):
        text = f"{_traceback(first)}\nThe clean-up after that failed too:\n\n{text}"
    for late in interruptions:
        text += f"\nThen a signal's handler raised:\n\n{_traceback(late, whole_chain=False)}"
    symptom, displaced, partners = _symptom(first)
    message, text = _clip(message, _LONGEST_MESSAGE), _clip(text, _LONGEST_TRACEBACK)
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


def _is_shown(older: BaseException, error: BaseException) -> bool:
    """Whether the error's traceback includes it, which a `from None` between the two prevents."""
    for link in chain(error):
        if link is older or (link.__suppress_context__ and link.__cause__ is None):
            return link is older
    return False


def _traceback(error: BaseException, *, whole_chain: bool = True) -> str:
    """Formats it without rankrun's frames."""
    whole = traceback.TracebackException.from_exception(error)
    parts = [whole]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not stacks.is_ours(frame.filename)]
        parts += [link for link in (part.__cause__, part.__context__) if link is not None]
    return "".join(whole.format(chain=whole_chain))


def _clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters left out ...] {text[-limit // 2 :]}"
