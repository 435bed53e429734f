"""Keeps pyarrow's allocator from starting a thread as it loads, which would leave a template unfit to fork.

pyarrow bundles jemalloc, whose own variable turns the thread off. Freed memory then goes back to the system
during later allocations. A value that the user has set stands.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rankrun._warm.settings import native_variables

APPLIES_TO = "pyarrow 27"

_VARIABLE = "JE_ARROW_MALLOC_CONF"


@contextmanager
def without_thread() -> Iterator[None]:
    """Sets the variable for native code alone, and only for a while."""
    is_ours = _VARIABLE not in native_variables()
    if is_ours:
        os.putenv(_VARIABLE, "background_thread:false")
    try:
        yield
    finally:
        if is_ours and _VARIABLE not in os.environ:
            os.unsetenv(_VARIABLE)
