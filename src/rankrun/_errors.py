"""The errors that rankrun raises for its own reasons."""


class UsageError(ValueError):
    """The request cannot be carried out as given. The text names the cause and the cure."""
