"""Leads absolute paths into a project to its copy, and back: in words, variables, messages and pickles."""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

VARIABLE = "RANKRUN_PROJECT"  # tells a rank in a copy what its Relocation is made of, as JSON

_BEFORE = r"""(?:^|(?<=[\s=:,;"'(\[{@<>])|(?<=://)|(?<=^-[A-Za-z]))"""
_AFTER = r"""(?=$|[/\s:,;"')\]}])"""


class Relocation:
    def __init__(self, roots: Sequence[str] = (), copy: str = "", spared: Sequence[str] = ()) -> None:
        """Takes each name of the project's folder, and the paths in it that are not to be led elsewhere.

        With no names it changes nothing.
        """
        self._roots, self._copy, self._spared = roots, copy, spared

    def __call__(self, text: str) -> str:
        """Relocates every path that stands in the text."""
        return self._pattern.sub(lambda _: self._copy, text) if self._is_in(text) else text

    @functools.cached_property
    def back(self) -> "Relocation":
        return Relocation([self._copy], self._roots[0]) if self._roots else self

    def variables(self) -> dict[str, str]:
        """Gives those from which a rank makes the same."""
        return {VARIABLE: json.dumps([self._roots, self._copy, self._spared])} if self._roots else {}

    def in_json(self, text: str) -> str:
        if not any(json.dumps(root)[1:-1] in text for root in self._roots):
            return text
        return json.dumps(with_texts(json.loads(text), self))

    def in_pickle(self, data: bytes) -> bytes:
        """Relocates each text that is a path, in the first of the pickles. Other texts are data, and stay."""
        if not any(root.encode(errors="surrogatepass") in data for root in self._roots):
            return data
        import pickle
        import pickletools

        view, parts, done = memoryview(data), list[bytes | memoryview](), 0
        changed: bytes | None = None
        for code, value, start in pickletools.genops(data):
            assert start is not None
            if changed is not None:
                parts.append(changed)
                changed, done = None, start
            if code.name == "FRAME":  # it holds a length, and may be left out
                changed = b""
            elif "UNICODE" in code.name and self._is_in(str(value)) and self._pattern.match(str(value)):
                text = self(str(value)).encode(errors="surrogatepass")
                changed = pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
            if changed is not None:
                parts.append(view[done:start])
        return b"".join([*parts, view[done:]])

    def _is_in(self, text: str) -> bool:
        return any(root in text for root in self._roots)

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        names = "|".join(map(re.escape, sorted(self._roots, key=len, reverse=True)))
        others = "".join(f"(?!/{re.escape(path)}{_AFTER})" for path in ["..", *self._spared])
        # A copy lies inside the project if that is a home, and is then not to be led into itself.
        own = f"{re.escape(self._copy)}|" * any(self._copy.startswith(f"{root}/") for root in self._roots)
        return re.compile(f"{_BEFORE}(?:{own}(?:{names}){others}){_AFTER}")


@functools.cache
def of_this_rank() -> Relocation:
    """Keeps its first answer, since the program may change its variables."""
    return Relocation(*json.loads(os.environ.get(VARIABLE, "[]")))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Changes each text in a message or in what JSON has read."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [with_texts(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else items
    return value


def as_one_text(item: object) -> Any:
    """Reduces a Path so that `in_pickle` can see it: by itself it is pickled part by part."""
    kind = type(item)
    is_path = kind.__name__ in ("PosixPath", "PurePosixPath") and kind.__module__.startswith("pathlib")
    return (kind, (str(item),)) if is_path else None
