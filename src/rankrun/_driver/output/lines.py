"""Merges many ranks' bytes into whole lines for one file, so that no two mix. It has no I/O and no clock."""

import re
from collections.abc import Hashable

LONGEST_LINE = 16 << 20
_LONGEST_BAR = 64 << 10
_ERASE = b"\r\x1b[K"
_TURN = 1.0  # a row's owner that is quiet for so long gives way
_ROW_START = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\r\n])", re.DOTALL)


class LineMerger:
    """Merges sources, each one stream of one rank. Every method returns the bytes to write.

    An unfinished line waits for its end. One that grows stale is shown all the same if it is a prompt or a
    progress bar: on a terminal it then owns the last row, and is redrawn below whatever else is printed.

        the last row is      another source's whole lines             another's stale, unfinished line
        free                 are written                              takes the row
        owned by a bar       erase the bar, which is drawn below      waits its turn, then ends the row
        owned by other text  end the row, which is then free          likewise

    Off a terminal nothing is erased and nothing waits its turn. The owner frees the row by ending its line.
    """

    def __init__(self, *, terminal: bool, alone: bool) -> None:
        self._terminal, self._alone = terminal, alone
        self._held: dict[Hashable, tuple[bytes, bytearray]] = {}  # each one's label and unwritten bytes
        self._owner: Hashable | None = None  # the source whose unfinished line was written last
        self._row = b""  # on a terminal, what the owner has drawn
        self._is_bar = False  # else it may be a prompt, which the user has answered since
        self._drawn_at = 0.0

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, source: Hashable, label: bytes, data: bytes) -> bytes:
        """Takes a source's bytes, and passes on the lines that they complete."""
        cut = data.rfind(b"\n") + 1
        held = self._held.pop(source, (label, bytearray()))[1]
        lines = b""
        if cut or len(held) > LONGEST_LINE:
            cut = cut or len(data)
            lines, held = self._put(source, label, bytes(held) + data[:cut]), bytearray()
        held += data[cut:]
        if held:
            self._held[source] = (label, held)
        return lines

    def show_stale(self, now: float) -> bytes:
        """Passes on the unfinished lines that are worth showing as they are."""
        shown = []
        for source, (label, held) in list(self._held.items()):
            is_bar = len(held) <= _LONGEST_BAR and b"\r" in held[:-1]
            if not (self._alone or is_bar or (self._terminal and len(held) <= _LONGEST_BAR)):
                continue
            if self._terminal and self._owner not in (None, source) and now - self._drawn_at < _TURN:
                del held[: max(0, held.rfind(b"\r", 0, -1))]  # only its latest state is worth showing
                continue
            del self._held[source]
            shown.append(self._put(source, label, bytes(held)))
            self._drawn_at = now
        return b"".join(shown)

    def flush(self) -> bytes:
        """Passes on every unfinished line."""
        held, self._held = self._held, {}
        return b"".join(self._put(source, label, bytes(data)) for source, (label, data) in held.items())

    def end_row(self) -> bytes:
        """Frees the last row, with a line end if it has an owner."""
        owner, self._owner, self._row = self._owner, None, b""
        return b"" if owner is None else b"\n"

    def _put(self, source: Hashable, label: bytes, data: bytes) -> bytes:
        """Labels the data, makes room for it on the last row, and notes who owns that afterwards."""
        if label and self._terminal and b"\r" in data:
            text = _ROW_START.sub(lambda _: label, data)
        else:
            text = data[:-1].replace(b"\n", b"\n" + label) + data[-1:] if label else data
        if (source != self._owner and not (self._terminal and data.startswith(b"\r"))) or (
            self._row.endswith(b"\r") and data[:1] not in b"\r\n"
        ):
            text = label + text
        ended = data.endswith(b"\n")
        if self._owner not in (None, source):
            if self._is_bar and ended and len(self._row) <= 1000:
                return _ERASE + text + self._row
            text = self.end_row() + text
        row = b"" if ended or not self._terminal else (self._row + text).rpartition(b"\n")[2]
        self._is_bar = b"\r" in row or (self._is_bar and source == self._owner and b"\n" not in data)
        self._owner, self._row = None if ended else source, row[row.rfind(b"\r", 0, -1) + 1 :][-_LONGEST_BAR:]
        return text
