"""The failure report as people read it: the cause first, and all of it on one screen."""

import os
import re
import signal
from collections.abc import Sequence

from rankrun._base.text import duration, shorten
from rankrun._driver.evidence import Blame, Failure, signal_name
from rankrun._driver.verdict import Ending
from rankrun._model import stacks
from rankrun._model.report import Cause, RankReport, failure_verb
from rankrun._model.stack_groups import name_ranks

_LINES = 24  # for all tracebacks together
_SHOWN_CAUSES = 3
_LISTED_PLACES = 5  # after those, with a line each
_WIDTH = 400
_FRAME = re.compile(r'  File "(.*)", line \d+.*\n(?:    .*\n)*')
_HEADING = re.compile(r"^.*Traceback \(most recent call last\):\n", re.MULTILINE)
_CARETS = re.compile(r"^ +[~^]+ *\n", re.MULTILINE)
_SIDES = ("mismatch", "deadlock", "hang")  # the kinds whose causes tell of one event


def failure_text(
    ending: Ending, ranks: Sequence[RankReport], seconds: float, closing: str, subject: str = "job"
) -> str:
    verb = failure_verb(ending.status)
    if ending.status == "interrupted" and ending.exit_code not in (128 + signal.SIGINT, 128 + signal.SIGPIPE):
        verb += f" by {signal_name(ending.exit_code - 128)}"
    opening = f"rankrun: {subject} {verb} after {duration(seconds)}."
    blocks = []
    shown = _distinct(ending.blames)[:_SHOWN_CAUSES]
    for index, blame in enumerate(shown):
        line = headline(blame, ranks)
        is_other_side = index and (ending.status == "deadlock" or blame.cause.kind in _SIDES)
        if ending.status == "timeout" or is_other_side:
            line = line[0].upper() + line[1:]
        else:
            line = f"{'Also' if index else 'Root cause'}: {line}"
        body = _body(blame.cause, _LINES // len(shown))
        blocks.append((line if index else f"{opening} {line}") + (f"\n\n{body}" if body else ""))
    others = [blame for blame in ending.blames if not any(blame is one for one in shown)]
    if listed := others[:_LISTED_PLACES] if ending.status in ("timeout", "deadlock") else []:
        blocks.append("\n".join(f"Also {headline(blame, ranks)}" for blame in listed))
    if rest := [rank for blame in others[len(listed) :] for rank in blame.cause.ranks]:
        more = len(others) - len(listed)
        blocks.append(
            f"The report has {more} more {'cause' if more == 1 else 'causes'}, on {name_ranks(rest)}."
        )
    # These sentences are about all of the ranks, and no stack may stand under them.
    sides = (cause for cause in ending.causes if cause.kind in _SIDES)
    blocks += [said for cause in sides if (said := cause.message.partition("\n")[2])][:1]
    if ending.remark:
        blocks.append(ending.remark if blocks else f"{opening} {ending.remark}")
    if not blocks:
        return f"{opening} {closing}".rstrip()
    return "\n\n".join([*blocks, closing] if closing else blocks)


def aftermath(
    ending: Ending,
    followers: list[int],
    stopped: list[int],
    killed: list[int],
    cut: list[int],
    late: list[Failure],
) -> str:
    """What became of the ranks that are not to blame, and whose clean-up was cut short."""
    blamed = {rank for cause in ending.causes for rank in cause.ranks}
    whom = "it" if len(blamed) == 1 and ending.causes[0].kind != "unknown" else "the others"
    sentences = []
    if lost := sorted(set(followers) - blamed) if ending.status in ("failed", "error") else []:
        sentences.append(
            f"{name_ranks(lost)} then lost {'its' if len(lost) == 1 else 'their'} connection to {whom}."
        )
    rest = sorted(set(stopped) - {*lost, *blamed, *killed, *cut})
    for group, fate in (
        (rest, "stopped"),
        (cut, "still cleaning up when the grace ended, and got SIGTERM"),
        (killed, "still running when the grace ended, and got SIGKILL"),
    ):
        if group:
            sentences.append(f"{name_ranks(group)} {'was' if len(group) == 1 else 'were'} {fate}.")
    # A handler that failed to save matters. After a failure, more errors are only noise.
    for failure in late[:1] if ending.status == "interrupted" else ():
        sentences.append(
            f"while stopping, rank {failure.rank} raised {shorten(failure.message.splitlines()[0], _WIDTH)}."
        )
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def waiting_for(ranks: list[int], grace: float) -> str:
    whom = name_ranks(ranks) if ranks else "the ranks' own processes"
    return f"Waiting for {whom} to save and end. The grace is {grace:g} s; Ctrl-C twice ends it."


def headline(blame: Blame, ranks: Sequence[RankReport]) -> str:
    cause = blame.cause
    first_line = shorten((blame.predicate or cause.message).partition("\n")[0], _WIDTH)
    hosts = list(dict.fromkeys(ranks[rank].host for rank in cause.ranks if rank < len(ranks))) or [cause.host]
    where = ", ".join(hosts) if len(hosts) <= 4 else f"{', '.join(hosts[:3])} and {len(hosts) - 3} more hosts"
    if cause.kind == "node_lost":
        which = f" ({name_ranks(cause.ranks)})" if cause.ranks else ""
        return f"{where}{which} was lost: {first_line}"
    who = f"{name_ranks(cause.ranks)} on {where}" if cause.ranks else where
    if cause.kind == "start" and not blame.predicate:
        return f"{who} could not start: {first_line}"
    if cause.kind == "exception":
        return f"{who} raised {first_line.partition(':')[0]}"
    return f"{'unknown; ' if cause.kind == 'unknown' else ''}{who} {first_line}"


def _distinct(blames: Sequence[Blame]) -> list[Blame]:
    """Leaves out those that differ from an earlier one only in their numbers, unless there is room."""
    if len(blames) <= _SHOWN_CAUSES:
        return list(blames)
    kinds: dict[tuple[str, str], Blame] = {}
    for blame in blames:
        kind, message = blame.cause.kind, blame.cause.message
        kinds.setdefault((kind, message if kind == "hang" else re.sub(r"\d+", "", message)), blame)
    return list(kinds.values())


def _body(cause: Cause, room: int) -> str:
    more = "" if cause.kind in ("exception", *_SIDES) else cause.message.partition("\n")[2]
    text = (more + "\n" if more else "") + _HEADING.sub("", cause.traceback)
    if "SyntaxError" not in cause.message:
        text = _CARETS.sub("", text)
    text = _folded(text).replace(f'File "{os.path.join(_cwd(), "")}', 'File "')
    lines = [shorten(line, _WIDTH) for line in text.splitlines() if line.strip()]
    if len(lines) <= room:
        return "\n".join(lines)
    # The lines around the start of the error's message matter most.
    start = cause.message.partition("\n")[0][:80]
    at = max((index for index, line in enumerate(lines) if start in line), default=len(lines) - 1)
    end = min(len(lines), at + room // 3)
    begin = max(0, end - room + 2)
    before = [f"  [{begin} earlier lines are in the report]"] if begin else []
    after = [f"  [{len(lines) - end} more lines are in the report]"] if end < len(lines) else []
    return "\n".join(before + lines[begin:end] + after)


def _folded(text: str) -> str:
    """Of each run of library frames, keeps the last."""
    pieces, run, position = [], 0, 0
    frames = list(_FRAME.finditer(text))
    for frame, following in zip(frames, [*frames[1:], None], strict=False):
        pieces.append(text[position : frame.start()])
        position = frame.end()
        goes_on = following and following.start() == frame.end() and stacks.is_library(following[1])
        if stacks.is_library(frame[1]) and goes_on:
            run += 1
            continue
        pieces.append((f"  [{run} library {'frame' if run == 1 else 'frames'}]\n" if run else "") + frame[0])
        run = 0
    return "".join(pieces) + text[position:]


def _cwd() -> str:
    try:
        return os.getcwd()
    except OSError:
        return "/"
