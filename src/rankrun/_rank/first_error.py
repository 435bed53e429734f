"""Picks, from errors that followed one another, the one that a report leads with.

Python ends with the last. That is right if the program raised it in place of an earlier one, or met it after
it had dealt with that. It is wrong if it only broke into the clean-up after an error that was on its way out.
"""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType, TracebackType

from rankrun._rank.shims.python_handlers import HandlerStep, reads_its_arguments
from rankrun._rank.stack import module_of, outwards


def first_error(error: BaseException, interruptions: Sequence[BaseException] = ()) -> BaseException:
    """`interruptions` are what signal handlers raised after the program had ended with this error."""
    if interruptions and has_lost_a_child(error):
        return interruptions[0]
    first = error
    for older in list(chain(error))[1:]:
        if (
            isinstance(older, Exception)
            and not _is_a_lost_child(older)
            and _broke_into_clean_up(first, older)
        ):
            first = older
    return first


def has_lost_a_child(error: BaseException) -> bool:
    """Whether a connection to a worker broke. The worker's end came first, though it is known only later."""
    return any(map(_is_a_lost_child, chain(error)))


def is_propagating(error: BaseException) -> bool:
    """Whether an error that some thread is handling will go on from there.

    It will from a `finally` or an `__exit__`, and from an `except` whose every branch raises or exits.
    """
    running = {frame for innermost in sys._current_frames().values() for frame in outwards(innermost)}
    for entry in _entries(error):
        if (frame := entry.tb_frame) in running:
            step = HandlerStep(frame.f_code, frame.f_lasti)
            return step.calls_exit or step.cannot_recover
    return False


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields it and those that led to it, newest first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_a_lost_child(error: BaseException) -> bool:
    is_broken = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
    return is_broken and any(_package(last.tb_frame) == "multiprocessing" for last in _entries(error)[-1:])


def _broke_into_clean_up(error: BaseException, older: BaseException) -> bool:
    if error.__cause__ is older or (error.__suppress_context__ and error.__context__ is older):
        return False
    entries = _entries(error)
    # The older one got as far as its handler, so the first frame that both have is the handler's.
    index_of = {entry.tb_frame: index for index, entry in enumerate(entries)}
    index = next((index_of[one.tb_frame] for one in _entries(older) if one.tb_frame in index_of), None)
    if index is None:
        return False
    step = _step_at(entries[index])
    if step.calls_exit:
        return not _is_a_verdict(entries[index + 1 :])
    if step.raises or isinstance(error, SystemExit):
        return step.is_in_finally
    return step.cannot_recover


def _is_a_verdict(entries: list[TracebackType]) -> bool:
    """Whether an `__exit__` looked at the error and raised its own, as that of `pytest.raises` does."""
    if not entries or not _step_at(entries[-1]).raises:
        return False
    method, raiser = entries[0].tb_frame, entries[-1].tb_frame
    return _package(method) == _package(raiser) and reads_its_arguments(method.f_code)


def _entries(error: BaseException) -> list[TracebackType]:
    """Lists its traceback, outermost first."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _step_at(entry: TracebackType) -> HandlerStep:
    return HandlerStep(entry.tb_frame.f_code, entry.tb_lasti)


def _package(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]
