"""The one message of the test protocol."""

from typing import Any, NamedTuple

from rankrun._wire.codec import ASIDE, message


@message(ASIDE)
class Words(NamedTuple):
    words: list[Any]
