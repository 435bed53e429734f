"""Makes HTML. A plain string is always text, whatever it holds; only what `tag` returns is markup."""

import html
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from rankrun._cli.plain import plain


class Markup(NamedTuple):
    html: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def tag(kind: str, /, *content: Content, **attributes: str) -> Markup:
    """Makes an element. `kind` is its name and any classes, as in "p.note.small"."""
    name, *classes = filter(None, kind.split("."))
    pairs = {"class": " ".join(classes), **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{_escaped(value)}"' for key, value in pairs.items() if value
    )
    return Markup(f"<{name}{written}>" + ("" if name == "meta" else f"{_joined(content)}</{name}>"))


def section(title: str, note: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p.note", note) if note else None, content)


def key(kind: str, label: str, sign: str = "") -> Markup:
    """Makes one entry of a legend."""
    return tag("span.key", tag(f"i.{kind}", sign), label)


def _joined(content: Content) -> str:
    if isinstance(content, Markup):
        return content.html
    if isinstance(content, str):
        return _escaped(content)
    return "".join(map(_joined, content or ()))


def _escaped(text: str) -> str:
    return html.escape(plain(text, keep="\n\t"))
