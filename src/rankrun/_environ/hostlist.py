"""Expands Slurm's lists of hosts, such as `node[01-04,7],login`, which --hosts takes where no Slurm is."""

import itertools
import math
import re

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._base.text import shorten

MAX_HOSTS = 1_000_000
MAX_NAME = 255
MAX_TEXT = 4_000_000

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s\[]+|\[)+")

# The numbers of one `lo-hi`, and the width that they are padded to.
_Span = tuple[range, int]


def split(text: str) -> list[str]:
    """Splits a list at commas and white space, except inside brackets."""
    if len(text) > MAX_TEXT:
        raise UsageError(f"A list of hosts may have {MAX_TEXT:,} characters at most. Write it with ranges.")
    return _ITEM.findall(text)


def count(text: str) -> int:
    """Counts the names that `expand` would give, without making them."""
    total = 0
    for item in split(text):
        _, groups = _parse(item)
        total += math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if total > MAX_HOSTS:
            raise UsageError(
                f"{shorten(text)!r} names more than {MAX_HOSTS:,} hosts, which is the limit. "
                "Check the bounds of its ranges."
            )
    return total


def expand(text: str) -> list[str]:
    """Returns every name in the list, in order, repeats included."""
    count(text)
    names = []
    for item in split(text):
        texts, groups = _parse(item)
        choices = [[texts[0]]]
        for group, after in zip(groups, texts[1:], strict=True):
            choices.append([f"{n:0{width}}{after}" for numbers, width in group for n in numbers])
        names += ["".join(parts) for parts in itertools.product(*choices)]
    return names


def _parse(item: str) -> tuple[list[str], list[list[_Span]]]:
    """Returns the plain texts of an item, and the bracket groups that lie between them."""
    pieces = _BRACKETS.split(item)
    texts = pieces[::2]
    if any("[" in text or "]" in text for text in texts):
        raise UsageError(f"{shorten(item)!r} has an unmatched bracket. Write a range as node[1-4,7].")
    groups = [[_span(item, word) for word in group.split(",")] for group in pieces[1 : 2 * MAX_NAME + 2 : 2]]
    digits = sum(max(max(width, len(str(numbers[-1]))) for numbers, width in group) for group in groups)
    if sum(map(len, texts)) + digits > MAX_NAME:
        raise UsageError(f"{shorten(item)!r} is too long: a host's name has {MAX_NAME} characters at most.")
    return texts, groups


def _span(item: str, word: str) -> _Span:
    first, dash, last = (part.strip() for part in word.partition("-"))
    low, high = whole_number(first), whole_number(last if dash else first)
    if low is None or high is None or low > high:
        raise UsageError(
            f"{shorten(item)!r} has the bad range {shorten(word)!r}. "
            "Brackets hold numbers and rising ranges, as in node[1-4,7]."
        )
    return range(low, high + 1), len(first)
