"""A rank's own exception, for the `__cause__` of an adapter's."""

import pickle


def rebuilt(pickled: bytes) -> BaseException | None:
    try:
        error = pickle.loads(pickled)
    except Exception:
        return None  # there is none, or its class is not known here; the failure's text has it
    return error if isinstance(error, BaseException) else None
