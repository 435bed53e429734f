"""Reads what native code prints before it aborts a process."""

import re
from typing import NamedTuple

# torch's own backtraces, in both of their forms, and glog's.
_BACKTRACE = re.compile(
    r"^(?:\[rank\d+\]: ?)?(?:frame #\d+: |#\d+ .* from .*:\d+$|Exception raised from .*most recent call first"
    r"|C\+\+ CapturedTraceback:|<omitting python frames>| +@ +0x[0-9a-f]+ ).*\n?",
    re.MULTILINE,
)
_LOG = r"(?:\[rank\d+\]:)?\[{}\d+ [^]\n]*\] "  # how torch's C++ begins a line of this level
_ANY_LOG, _WARNING = re.compile(_LOG.format("[IWEF]")), re.compile(_LOG.format("[IW]") + ".*")
_OPENING = re.compile(r"  what\(\): +|" + _LOG.format("F"))
# They differ from rank to rank, and would keep equal errors apart.
_LABELS = re.compile(r"\[(?:PG [^]\n]*)?Rank \d+\] |block: \[[\d,]+\], thread: \[[\d,]+\] ")
_WATCHDOG = re.compile(r"^.* watchdog thread terminated with exception: ")
_ASSERTION = re.compile(r"^.*block: \[.*Assertion .* failed.*$", re.MULTILINE)


class AbortWords(NamedTuple):
    reason: str  # in one line
    text: str


def without_backtraces(stderr: str) -> str:
    return _BACKTRACE.sub("", stderr)


def without_warnings(stderr: str) -> str:
    return _WARNING.sub("", stderr)


def abort_in(stderr: str) -> AbortWords | None:
    """Finds the last uncaught C++ exception, or the last fatal line of torch's log."""
    openings = list(_OPENING.finditer(stderr))
    if not openings:
        return None
    before, after = stderr[: openings[-1].start()], stderr[openings[-1].end() :]
    own = _ANY_LOG.split(after)[0]  # other threads go on logging
    lines = [line for line in _LABELS.sub("", own).splitlines() if line.strip()]
    if not lines:
        return None
    # CUDA's error only says that a kernel's assertion failed. The kernel has printed which.
    assertion = [_LABELS.sub("", line) for line in _ASSERTION.findall(before)[-1:]]
    return AbortWords(_WATCHDOG.sub("", lines[0]).strip(), "".join(f"{line}\n" for line in assertion + lines))
