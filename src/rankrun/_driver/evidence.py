"""What is known of each rank, and the causes that follow from it. No I/O."""

import signal
from collections.abc import Iterable
from typing import NamedTuple

from rankrun._model import stacks
from rankrun._model.ranks import RankSpec
from rankrun._model.report import Cause, RankReport
from rankrun._model.symptoms import (
    LOST,
    TIMEOUT,
    is_a_gpu_error,
    is_about_a_connection,
    quoted_symptom,
    symptom_of,
)
from rankrun._wire.messages import Exited, Failed, Stack

_LAST_LINES = 12
_CLEAN_UP = ("During handling of the above exception", "Exception ignored in atexit callback")
_SHORT_OF_MEMORY = (
    "Load less at once, run fewer ranks or workers on that node, or give the job more memory.\n"
)
_WHO_KILLS = (
    "Most often a limit on memory sends it, or else a scheduler or a person.\n"
    "Look in that node's `dmesg`, and at what the scheduler or the container says of the job.\n"
)


class Failure(NamedTuple):
    rank: int
    kind: str  # as in a Cause
    code: int  # the job's exit status, if this is the cause
    message: str
    traceback: str = ""
    symptom: str = ""
    displaced: bool = False
    partners: list[list[int]] | None = None
    held: bool = False  # its connections stayed open, so no peer can have failed because of it
    machine: str = ""  # the one at fault, if that is the launcher's and no rank is to blame
    # How a headline goes on after one rank and after several, if that is not what its kind implies.
    predicates: tuple[str, str] = ("", "")


class Blame(NamedTuple):
    """A cause, and the words that follow its ranks and hosts in a headline, unless its kind implies them."""

    cause: Cause
    predicate: str = ""


def was_or_were(state: str) -> tuple[str, str]:
    """A Failure's predicates for ranks that were in this state."""
    return f"was {state}", f"were {state}"


class RankState:
    def __init__(self, rank_spec: RankSpec) -> None:
        self.rank_spec = rank_spec
        self.host = rank_spec.host
        self.pid: int | None = None
        self.started: float | None = None
        self.ended: float | None = None
        self.exited: Exited | None = None
        self.finished = False  # its program ended well, though its process may linger
        self.failure: Failure | None = None
        self.seen: Stack | None = None
        self.joins = 0  # how often it has got through a meeting of all ranks
        self.joining = False  # it is waiting at one

    def report(self, log: str | None) -> RankReport:
        place, exited = self.rank_spec, self.exited
        seconds = None if self.started is None or self.ended is None else round(self.ended - self.started, 3)
        code, number = (exited.code, exited.signal) if exited else (None, None)
        return RankReport(place.rank, place.local_rank, self.host, self.pid, code, number, seconds, log)


def reported(failed: Failed) -> Failure:
    symptom = failed.symptom or quoted_symptom(failed.message)
    return Failure(*failed._replace(symptom=symptom), held=True)


def of_exit(exited: Exited) -> Failure:
    """Makes the Failure of a rank that ended badly without a word to its agent."""
    if exited.raised:
        return reported(exited.raised)._replace(held=False)
    words = _last_lines(exited.stderr)
    if exited.signal is None:
        code = exited.code or 1
        symptom = symptom_of(_last_error(exited.stderr))
        own = _before_clean_up(exited.stderr) if symptom else ""
        message = f"exited with code {code}"
        return Failure(exited.rank, "exit", code, message, _last_lines(own) or words, symptom, bool(own))
    state, text, symptom = f"killed by {signal_name(exited.signal)}", "", ""
    if exited.out_of_memory:
        state += ", and the kernel reports that it ran out of memory"
    elif exited.signal in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        state += ", which rankrun did not send"
    if exited.signal == signal.SIGKILL:
        text = _after_a_kill(exited)
    elif exited.signal == signal.SIGABRT:
        from rankrun._model import aborts

        if abort := aborts.abort_in(exited.stderr):
            state, text, symptom = f"{state}: {abort.reason}", abort.text, symptom_of(abort.text)
        else:
            text, symptom = words, symptom_of(aborts.without_warnings(words))
    text = stacks.format_frames(exited.frames or ()) + text
    said = was_or_were(state)
    return Failure(exited.rank, "signal", 128 + exited.signal, said[0], text, symptom, predicates=said)


def _after_a_kill(exited: Exited) -> str:
    """SIGKILL leaves no stack, so its memory is all that is known of the rank."""
    mebibytes = exited.memory / (1 << 20)
    size = f"{mebibytes:.0f} MiB" if mebibytes < 1024 else f"{mebibytes / 1024:.1f} GiB"
    peak = f"Rank {exited.rank}'s peak use of main memory was {size}, without any workers that still ran.\n"
    return (peak if exited.memory else "") + (_SHORT_OF_MEMORY if exited.out_of_memory else _WHO_KILLS)


def may_be_a_consequence(failure: Failure) -> bool:
    """Whether a peer's death could explain it, in a framework whose errors are not known by name."""
    if failure.kind == "signal" and failure.code == 128 + signal.SIGABRT:
        return not is_a_gpu_error(failure.message)
    return failure.kind == "exit" or is_a_broken_connection(failure)


def is_a_broken_connection(failure: Failure) -> bool:
    if failure.kind == "signal":
        return failure.code == 128 + signal.SIGPIPE
    return failure.kind == "exception" and is_about_a_connection(failure.message)


def blames_of(failures: Iterable[Failure], ranks: list[RankState]) -> list[Blame]:
    """Makes one cause of each group of identical failures."""
    groups: dict[tuple[str, str, str], tuple[Failure, list[int]]] = {}
    for failure in failures:
        # The last words of a process that exits are whatever it happened to print. Those on a killed one
        # differ only in its memory.
        is_killed = (failure.kind, failure.code) == ("signal", 128 + signal.SIGKILL)
        is_incidental = is_killed or (failure.kind == "exit" and not failure.held)
        key = failure.kind, failure.message, "" if is_incidental else failure.traceback
        groups.setdefault(key, (failure, []))[1].append(failure.rank)
    return [
        Blame(
            Cause(
                [] if first.machine else sorted(members),
                first.machine or ranks[min(members)].host,
                first.message,
                first.traceback,
                first.kind,
            ),
            first.predicates[len(members) > 1 and not first.machine],
        )
        for first, members in groups.values()
    ]


def hanging(seen: Iterable[Stack]) -> list[Failure]:
    """Makes a Failure of where each rank was, with the minority first."""
    from rankrun._model import stack_groups

    failures = []
    for place in stack_groups.merge(seen):
        clause, stack = stack_groups.describe(place)
        failures += [stuck(rank, clause, stack) for rank in place.ranks]
    return failures


def stuck(rank: int, state: str, stack: str = "") -> Failure:
    """Makes the Failure of a rank that was in this state when time ran out."""
    return Failure(rank, "hang", 124, f"was {state}", stack, predicates=was_or_were(state))


def needed_by(symptoms: list[Failure], finishers: list[int]) -> list[int]:
    """Picks the finishers that the failed calls dealt with: all, unless the first call is known."""
    if symptoms[0].partners is None:
        return finishers
    spans = {range(*run) for symptom in symptoms for run in symptom.partners or ()}
    return [rank for rank in finishers if any(rank in span for span in spans)]


def explain(symptoms: list[Failure], leavers: list[int], seen: list[Stack]) -> list[Failure]:
    """Finds the cause when ranks have only lost connections or timed out, and nobody has owned up."""
    first = symptoms[0]
    handling = [
        one.handling for one in seen if one.handling and not one.handling.symptom and one.handling.code
    ]
    if handling and first.symptom == LOST:
        return [reported(failed) for failed in handling]  # still in a slow finally
    if leavers and (first.symptom == LOST or not seen):
        return left_early(leavers, still_communicating(first.rank, first.traceback))
    if seen and first.symptom == TIMEOUT:
        if handling:
            return [reported(failed) for failed in handling]
        waiter = f"Rank {first.rank} gave up waiting: {first.message}\n"
        return [one._replace(code=1, traceback=one.traceback + waiter) for one in hanging(seen)]
    if displaced := [symptom for symptom in symptoms if symptom.displaced]:
        return displaced  # its own exception is further up the traceback
    what = "lost a connection" if first.symptom == LOST else "timed out waiting for its peers"
    return [first._replace(kind="unknown", message=f"{what}, and no rank failed by itself")]


def still_communicating(rank: int, traceback: str) -> str:
    return f"Rank {rank} was still communicating:\n{traceback}"


def left_early(
    ranks: Iterable[int],
    detail: str,
    what: str = "the others still needed {it}",
    *,
    have_finished: bool = True,
) -> list[Failure]:
    how = "left with status 0" if have_finished else "destroyed the process group"
    one, many = (f"{how} while {what.format(it=it)}" for it in ("it", "them"))
    return [Failure(rank, "left_early", 1, one, detail, predicates=(one, many)) for rank in ranks]


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _last_lines(stderr: str) -> str:
    return "".join(f"{line}\n" for line in stderr.rstrip().splitlines()[-_LAST_LINES:])


def _before_clean_up(stderr: str) -> str:
    """Cuts after the rank's own exception, if the symptom came only from its clean-up code."""
    for words in _CLEAN_UP:
        before, found, _ = stderr.partition(words)
        before = before.rpartition("\n")[0]  # torch prefixes each line
        if found and '  File "' in before and not symptom_of(_last_error(before)):
            return before
    return ""


def _last_error(stderr: str) -> str:
    """Picks the end of the last traceback, or else the last lines: an earlier warning is no evidence."""
    lines = stderr.rstrip().splitlines()
    frames = [index for index, line in enumerate(lines) if '  File "' in line]
    return "\n".join(lines[frames[-1] + 2 : frames[-1] + 6] if frames else lines[-3:])
