"""Makes a rank what multiprocessing's spawn makes a child, with the two functions that spawn itself uses.

They are not documented. Nor is the flag `_inheriting`, which has a main script without its guard raise as
it is imported again, where it would otherwise start ranks without end.
"""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import spawn
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.14"


def describe_parent() -> dict[str, Any]:
    """Returns this process's path, arguments, folder, main module and start method."""
    with suppress(RuntimeError):  # as torch's harness does, and its processes then inherit
        multiprocessing.set_start_method("spawn")
    facts = spawn.get_preparation_data("process")
    del facts["authkey"]  # every rank of an entry has it
    return facts


@contextmanager
def inheriting(facts: dict[str, Any]) -> Iterator[None]:
    """Takes on those facts, which imports the main module. The block is for the child's further imports."""
    state = vars(multiprocessing.current_process())
    state["_inheriting"] = True
    try:
        spawn.prepare(facts)
        yield
    finally:
        del state["_inheriting"]
