"""Numbers read from environment variables, with errors that name the variable."""

from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._base.text import shorten


def show(env: Mapping[str, str], name: str) -> str:
    """`NAME=value`, fit for one line of a message."""
    value = shorten(env.get(name, ""))
    return f"{name}={value if value.isprintable() else repr(value)}"


def first_set(env: Mapping[str, str], *names: str) -> str | None:
    """The first of `names` that has a value. An empty one, as `export X=$UNSET` leaves, does not count."""
    return next((name for name in names if env.get(name)), None)


def number(env: Mapping[str, str], name: str, lowest: int = 0, highest: int | None = None) -> int:
    value = whole_number(env.get(name, "").strip())
    if value is None or value < lowest or (highest is not None and value > highest):
        wanted = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise UsageError(f"{show(env, name)} must be a whole number {wanted}. Correct it or unset it.")
    return value


def contradiction(env: Mapping[str, str], why: str, *names: str) -> UsageError:
    listed = " and ".join(show(env, name) for name in names)
    return UsageError(
        f"{listed} contradict each other: {why}. "
        "Remove the setting that overrides the launcher's, or that is left over from another job."
    )
