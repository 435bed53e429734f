"""Writes torchrun's own files, beside rankrun's: <run id>_<random>/attempt_<n>/<local rank>/.

Every job has the folders, because @record fails if its error file's folder is missing. A job that
asked for no file in them, and got none, takes them away again.
"""

import contextlib
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from rankrun._base.files import Appender
from rankrun._base.text import STREAMS, whole_lines
from rankrun._driver.api import OutputSink
from rankrun._model.ranks import RankSpec

if TYPE_CHECKING:
    from rankrun._driver.api import Logs

_PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"


class TorchrunLogs(OutputSink):
    """Carries out --redirects, --tee and the filters. `here` says that all ranks run on this machine."""

    def __init__(self, values: Mapping[str, Any], environ: Mapping[str, str], *, here: bool) -> None:
        # For the @record of each rank that this rankrun started in the last attempt; empty if it has none.
        self.error_files: dict[int, str] = {}
        self._values, self._here = values, here
        self._template = values.get("log_line_prefix_template") or environ.get(_PREFIX_VARIABLE)
        self._logs: Logs
        self._roots: dict[int, str] = {}
        self._folders: dict[str, None] = {}
        self._attempt = ""
        self._files: dict[tuple[int, int], str] = {}
        self._line_filters: dict[tuple[int, int], _LineFilter] = {}
        self._streams, self._filtered = Appender(self._lose), Appender(self._warn)
        self.captures = any(values.get(key) for key in ("redirects", "tee")) or any(
            map(self._filters, STREAMS)
        )

    def open(self, logs: "Logs") -> None:
        self._logs = logs
        logs.at_end.append(self._close)

    def begin(self, rank: RankSpec, variables: dict[str, str]) -> None:
        if self._attempt != (attempt := f"attempt_{variables['TORCHELASTIC_RESTART_COUNT']}"):
            self._end_attempt()
            self._attempt, self.error_files = attempt, {}
        self.error_files[rank.rank] = ""
        # Another machine may not see the folder, and its ranks' tracebacks reach the report anyway.
        if not (self._logs.folder and (self._here or self.captures)):
            return
        name = f"{variables['TORCHELASTIC_RUN_ID'].replace(os.sep, '_')[:50]}_{os.urandom(4).hex()}"
        root = self._roots.setdefault(0 if self._here else rank.node_rank, name)
        shared = os.path.join(self._logs.folder, root, attempt)
        own = os.path.join(shared, str(rank.local_rank))
        self._logs.disk.do(partial(self._make, rank.rank, own, variables, self.error_files))
        for stream in STREAMS:
            self._add_stream(rank, stream, own)

    def prefix(self, rank: RankSpec, stream: int, usual: str) -> str | None:
        if not self._shown(rank):
            return None
        if (rank.rank, stream) in self._files:
            return self._role_prefix(rank) if self._asks("tee", rank, stream) else None
        return usual

    def write(self, rank: int, stream: int, data: bytes) -> None:
        if file := self._files.get((rank, stream)):
            self._logs.disk.feed(self._streams.append, file, data)
        if (picker := self._line_filters.get((rank, stream))) and (lines := picker.feed(data)):
            self._logs.disk.feed(self._filtered.append, picker.file, lines)

    def traceback(self, rank: int, text: bytes) -> None:
        self.write(rank, 2, text)

    def _make(self, rank: int, own: str, variables: dict[str, str], error_files: dict[int, str]) -> None:
        """Makes a rank's folder, on the disk's thread. Only if that works is the rank told of its file."""
        with self._filtered.trying():
            os.makedirs(own, exist_ok=True)
            shared = os.path.dirname(own)
            self._folders |= dict.fromkeys([os.path.dirname(shared), shared, own])
            if self._here:
                variables["TORCHELASTIC_ERROR_FILE"] = error_files[rank] = os.path.join(own, "error.json")

    def _close(self) -> None:
        self._end_attempt()
        if not self.captures:
            self._logs.disk.do(self._remove_folders)

    def _remove_folders(self) -> None:
        for folder in reversed(self._folders):
            with contextlib.suppress(OSError):  # it holds an error file
                os.rmdir(folder)

    def _add_stream(self, rank: RankSpec, stream: int, folder: str) -> None:
        teed = self._asks("tee", rank, stream)
        if teed or self._asks("redirects", rank, stream):
            file = self._files[rank.rank, stream] = os.path.join(folder, f"{STREAMS[stream]}.log")
            self._logs.disk.feed(self._streams.append, file, b"")
        if filters := self._filters(stream):
            file = os.path.join(os.path.dirname(folder), f"filtered_{STREAMS[stream]}.log")
            self._logs.disk.feed(self._filtered.append, file, b"")
            if teed and self._shown(rank):
                self._line_filters[rank.rank, stream] = _LineFilter(file, self._role_prefix(rank), filters)

    def _asks(self, key: str, rank: RankSpec, stream: int) -> bool:
        """Tells whether --redirects or --tee names the stream, whose number is also its bit there."""
        given = self._values.get(key, 0)
        return bool(stream & (given if isinstance(given, int) else given.get(rank.local_rank, 0)))

    def _filters(self, stream: int) -> list[str]:
        return list(self._values.get(f"duplicate_{STREAMS[stream]}_filters", ()))

    def _shown(self, rank: RankSpec) -> bool:
        chosen = self._values.get("local_ranks_filter")
        return not chosen or rank.local_rank in chosen

    def _role_prefix(self, rank: RankSpec) -> str:
        role = self._values.get("role", "default")
        if not self._template:
            return f"[{role}{rank.local_rank}]:"
        from string import Template

        places = {"role_name": role, "rank": rank.rank, "local_rank": rank.local_rank}
        return Template(self._template).safe_substitute(places, hostname=rank.host)

    def _end_attempt(self) -> None:
        for picker in self._line_filters.values():
            self._logs.disk.feed(self._filtered.append, picker.file, picker.feed(b"\n"))
        self._files, self._line_filters = {}, {}
        for files in (self._streams, self._filtered):
            self._logs.disk.do(files.close)

    def _lose(self, error: OSError) -> None:
        """Fails the job, since under torchrun the rank itself would have met this error."""
        self._logs.lose(f"the files of --redirects or --tee in {self._logs.folder}", error)

    def _warn(self, error: OSError) -> None:
        self._logs.say(f"cannot write torchrun's logs ({error.strerror}). The job goes on.")


class _LineFilter:
    """Picks the lines of one stream that hold any of some texts."""

    def __init__(self, file: str, prefix: str, texts: list[str]) -> None:
        self.file = file
        self._prefix, self._texts = os.fsencode(prefix), [os.fsencode(text) for text in texts]
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        lines, self._held = whole_lines(self._held + data)
        wanted = (line for line in lines if line and any(text in line for text in self._texts))
        return b"".join(self._prefix + line + b"\n" for line in wanted)
