"""Leads absolute paths into a project to its copy, wherever they stand in a word or a variable."""

import os
import re
from collections.abc import Sequence
from typing import Any

VARIABLE = "RANKRUN_PROJECT"  # tells a rank in a copy what its Relocation is made of, as JSON

_BEFORE = r"""(?:^|(?<=[\s=:,;"'(\[{@<>])|(?<=://)|(?<=^-[A-Za-z]))"""
_AFTER = r"""(?=$|[/\s:,;"')\]}])"""


class Relocation:
    def __init__(self, roots: Sequence[str], copy: str, spared: Sequence[str] = ()) -> None:
        """Takes each name of the project's folder, and the paths in it that are not to be led elsewhere."""
        self.roots, self.copy, self.spared = list(roots), copy, list(spared)
        names = "|".join(map(re.escape, sorted(roots, key=len, reverse=True)))
        others = "".join(f"(?!/{re.escape(path)}{_AFTER})" for path in spared)
        # A copy may lie inside the project, if that is a home.
        self._pattern = re.compile(f"{_BEFORE}(?:{re.escape(copy)}|(?:{names}){others}){_AFTER}")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda _: self.copy, text)

    def back(self) -> "Relocation":
        return Relocation([self.copy], self.roots[0])

    def in_value(self, value: Any) -> Any:
        """Relocates a path, or a text that is one. Anything else is given back as it is."""
        if type(value) is str and value.startswith("/"):
            return self._pattern.sub(lambda _: self.copy, value, 1) if self._pattern.match(value) else value
        if isinstance(value, os.PathLike) and type(value).__module__.startswith("pathlib"):
            return type(value)(self.in_value(os.fspath(value)))  # type: ignore[call-arg]
        return value


def of_this_rank() -> Relocation | None:
    if text := os.environ.get(VARIABLE):
        import json

        return Relocation(*json.loads(text))
    return None
