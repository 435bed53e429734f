"""Passes what this rankrun's ranks print in one attempt to the console, the logs and the front door."""

from collections.abc import Sequence

from rankrun._driver.context import JobContext
from rankrun._model.ranks import RankSpec
from rankrun._wire.messages import Failed, NotPreloaded

_STREAMS = (1, 2)


class RankOutput:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._labels: dict[tuple[int, int], bytes | None] = {}  # None for a stream that is not shown
        self._noticed: set[str] = set()

    def columns(self, rank: RankSpec) -> list[int]:
        """Gives the width of each stream's terminal, or 0 for a pipe.

        The label is taken off, or a bar of the full width would wrap and take a new row at each update.
        """
        widths = [0, 0] if self._context.spec.output.captures else self._context.console.terminals
        return [
            width and max(1, width - len(self._label(rank, stream) or b""))
            for stream, width in zip(_STREAMS, widths, strict=True)
        ]

    def begin(self, ranks: Sequence[RankSpec]) -> None:
        for rank in ranks:
            labels = {(rank.rank, stream): self._label(rank, stream) for stream in _STREAMS}
            self._labels |= labels
            if None in labels.values():
                self._context.logs.keep_whole(rank.rank)

    def write(self, rank: int, stream: int, data: bytes) -> None:
        context = self._context
        context.logs.write(rank, data)
        context.spec.output.write(rank, stream, data)
        if (label := self._labels.get((rank, stream))) is not None:
            context.console.show(rank, stream, label, data)

    def failed(self, failure: Failed) -> None:
        """Adds the traceback to the rank's files. The console gets it only once, in the report."""
        context, text = self._context, failure.traceback.encode(errors="backslashreplace")
        context.logs.write(failure.rank, text)
        if failure.kind == "exception":
            context.spec.output.traceback(failure.rank, text)

    def notice(self, host: str, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self._context.note(f"{host}: {text}")

    def not_preloaded(self, left_out: NotPreloaded) -> None:
        """Records a module that the template left out. Only one that the user named is worth a note."""
        if left_out not in self._context.not_preloaded:
            self._context.not_preloaded.append(left_out)
            if left_out.step in self._context.options.preload:
                self._context.note(left_out.text)

    def _label(self, rank: RankSpec, stream: int) -> bytes | None:
        labelled = self._context.options.label
        if labelled is None:
            labelled = bool(self._context.console.terminals[stream - 1])
        prefix = self._context.spec.output.prefix(rank, stream, f"[rank {rank.rank}] " if labelled else "")
        return None if prefix is None else prefix.encode(errors="surrogateescape")
