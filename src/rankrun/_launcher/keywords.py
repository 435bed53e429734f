"""Gives Launcher a keyword for each option, so that no option is written a second time.

`help()` and `inspect.signature` read a signature at run time, while editors and type checkers read the
source. One decorator serves both.
"""

import functools
from collections.abc import Callable
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from rankrun._model.options import DECLARED, Options, record

_P = ParamSpec("_P")
_Init = Callable[..., None]

if TYPE_CHECKING:

    @record
    class _Keywords(Options):
        backend: str | None = "auto"

else:
    _Keywords = Options


def _with_options(init: _Init) -> _Init:
    """Replaces the `**options` of a constructor with a keyword for each option that it does not name."""
    written = signature(init)
    *named, gathered = written.parameters.values()
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=option.type)
        for name, option in DECLARED.items()
        if name not in written.parameters
    ]
    whole = written.replace(parameters=[*named, *keywords])

    @functools.wraps(init)
    def checking(*args: object, **given: object) -> None:
        for name in given:
            if name not in whole.parameters:
                raise TypeError(f"{init.__qualname__}() got an unexpected keyword argument {name!r}")
        init(*args, **given)

    vars(checking)["__signature__"] = whole
    checking.__annotations__ = init.__annotations__ | {one.name: one.annotation for one in keywords}
    del checking.__annotations__[gathered.name]
    return checking


def _typed_as(model: Callable[_P, object]) -> Callable[[_Init], Callable[Concatenate[Any, _P], None]]:
    """Makes type checkers take the decorated method to have the parameters of `model`."""
    return _with_options


takes_options = _typed_as(_Keywords)
