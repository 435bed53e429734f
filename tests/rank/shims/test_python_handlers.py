"""What a handler's bytecode tells: whether its error goes on, and whether a later one only broke into it."""

import contextlib
import sys
import textwrap

import pytest

from rankrun._rank.first_error import first_error, is_propagating
from rankrun._rank.shims import python_handlers

HELPERS = """
class Closing:
    def __enter__(self): pass
    def __exit__(self, *error): step()

@contextlib.contextmanager
def closing():
    try:
        yield
    finally:
        step()

@contextlib.contextmanager
def forgiving():
    try:
        yield
    except KeyError:
        step()

def wrapping_step():
    try:
        step()
    except OSError as error:
        raise OSError from error
"""
TRY = "try:\n    {}[0]\n"
CLEAN_UP = [
    TRY + "finally:\n    step()",
    TRY + "finally:\n    wrapping_step()",
    TRY + "finally:\n    for _ in 'a':\n        if sys:\n            step()",
    TRY + "finally:\n    try:\n        step()\n    except EOFError:\n        pass",
    TRY + "finally:\n    with contextlib.nullcontext():\n        step()",
    TRY + "except EOFError:\n    pass\nfinally:\n    step()",
    TRY + "except KeyError:\n    raise\nfinally:\n    step()",
    TRY + "except KeyError:\n    step()\n    raise",
    TRY + "except KeyError as error:\n    step()\n    raise EOFError from error",
    TRY + "except:\n    step()\n    sys.exit(1)",
    "with Closing():\n    {}[0]",
    "with closing():\n    {}[0]",
    "with contextlib.ExitStack() as stack:\n    stack.callback(step)\n    {}[0]",
]
RECOVERY = [
    TRY + "except KeyError:\n    step()",
    TRY + "except:\n    step()",
    TRY + "except KeyError as error:\n    step()\n    if not sys:\n        raise",
    TRY + "except KeyError:\n    step()\nfinally:\n    pass",
    TRY + "except KeyError:\n    step()\nraise EOFError",
    "for _ in 'a':\n    try:\n        {}[0]\n    except KeyError:\n        step()\n        continue",
    "with forgiving():\n    {}[0]",
    *(TRY + f"except KeyError:\n    step()\n    sys.exit({well})" for well in ("", 0, None, False)),
]


def escaping(source, step=None, *, in_function=False):
    if in_function:
        source = f"def main():\n{textwrap.indent(source, '    ')}\nmain()"
    try:
        exec(HELPERS + source, {"step": step, "sys": sys, "contextlib": contextlib, "pytest": pytest})
    except BaseException as error:
        return error


def trip():
    raise OSError


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("source", CLEAN_UP + RECOVERY)
def test_clean_up_is_told_from_recovery(source, in_function):
    seen = []
    escaping(source, lambda: seen.append(is_propagating(sys.exc_info()[1])), in_function=in_function)
    assert seen == [source in CLEAN_UP]
    first = first_error(escaping(source, trip, in_function=in_function))
    assert type(first) is (KeyError if source in CLEAN_UP else OSError)


@pytest.mark.parametrize(
    ("source", "first"),
    [
        (TRY + "except KeyError as error:\n    raise OSError from error", OSError),
        (TRY + "except KeyError:\n    raise OSError from None", OSError),
        (TRY + "except KeyError:\n    raise OSError", OSError),
        (TRY + "except:\n    raise OSError", OSError),
        (TRY + "except KeyError:\n    sys.exit(3)", SystemExit),
        (TRY + "except KeyError:\n    raise OSError\nfinally:\n    1 / 0", OSError),
        (TRY + "finally:\n    assert not sys", KeyError),
        (TRY + "finally:\n    sys.exit(3)", KeyError),
        (TRY + "finally:\n    try:\n        1 / 0\n    finally:\n        [][0]", KeyError),
        ("try:\n    raise KeyboardInterrupt\nfinally:\n    1 / 0", ZeroDivisionError),
        ("try:\n    sys.exit()\nfinally:\n    1 / 0", ZeroDivisionError),
        ("with pytest.raises(KeyError, match='other'):\n    {}[0]", AssertionError),
    ],
)
def test_an_error_that_is_raised_in_place_of_another_leads(source, first):
    assert type(first_error(escaping(source))) is first


@pytest.mark.parametrize(
    ("source", "guards"),
    [
        ("step()", []),
        ("[step() for _ in 'a']", []),
        ("try:\n    step()\nfinally:\n    pass", [[]]),
        ("try:\n    pass\nexcept KeyError:\n    pass\nstep()", []),
        ("with contextlib.nullcontext():\n    step()", [["contextlib"]]),
        ("try:\n    with Closing():\n        step()\nexcept KeyError:\n    pass", [[], ["Closing"]]),
    ],
)
def test_the_guards_around_an_instruction(source, guards):
    seen = []
    escaping(source, lambda: seen.append(sorted(python_handlers.guards(sys._getframe(1)))), in_function=True)
    assert seen[0] == guards
