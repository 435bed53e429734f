"""Pickles a call for the ranks, and unpickles what they send back.

Whatever a rank could not import travels by value, and the modules that travel by name are what a scout
imports. A rank first runs the top level of a guarded script, and the caller's values are laid over that.
"""

import io
import linecache
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._launcher.call_pickler import CallPickler, PicklingRules
from rankrun._launcher.script import guarded_script
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan
from rankrun._plan import preloading
from rankrun._plan.check import check_preload
from rankrun._rank import pickles, top_level

Call = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]


class PickledCall(NamedTuple):
    data: bytes  # for `load_call` in _rank/function.py, behind a header of _rank/top_level.py
    modules: list[str]  # that it names
    uses_main: bool
    lacks_values: bool
    rules: PicklingRules  # that gave it


def pack(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    backend: str | None,
) -> tuple[bytes, PreloadPlan | None]:
    """Gives the payload for _rank/function.py, and what to preload for it."""
    rules = PicklingRules(options, guarded_script())
    pickled = pickle_what_can_travel((fn, args, kwargs), rules)
    header = top_level.header(rules.script if pickled.uses_main else None)
    group = backend is not None and options.framework in ("torch", "deepspeed")
    # A script's top level is likely to import Launcher, and most of that time goes on the driver.
    preload = preloading.for_function(
        header, pickled.data, pickled.modules, options, "rankrun._driver.api", group=group
    )
    return header + pickled.data, preload


def pickle_call(call: Call, rules: PicklingRules) -> PickledCall:
    """Raises TypeError, which names what cannot be pickled."""
    buffer = io.BytesIO()
    with CallPickler(buffer, rules) as pickler:
        try:
            pickler.dump((*call, dict(rules.more_globals)))
        except Exception as error:
            raise TypeError(_explain(call, rules, error)) from None
        files = {code.co_filename for code in pickler.code}
        bound = pickles.bound_in_main(pickler.by_value.values())
        pickler.dump((dict(pickler.by_value), bound, {file: linecache.getlines(file) for file in files}))
    pickles.sent_classes.update({key: it for key, it in pickler.by_value.items() if isinstance(it, type)})
    if not rules.options.cold:
        check_preload(rules.options, pickler.finder)
    return PickledCall(
        buffer.getvalue(), list(pickler.references), pickler.uses_main, pickler.lacks_values, rules
    )


def pickle_what_can_travel(call: Call, rules: PicklingRules) -> PickledCall:
    """Like `pickle_call`, but it leaves to the ranks the script's globals that cannot be pickled."""
    try:
        return pickle_call(call, rules)
    except TypeError:
        if not rules.script:
            raise
    from rankrun._launcher.leaving import left_to_ranks

    left, more_globals = left_to_ranks(
        call, rules.script.shared_names(), lambda value, names: _try(value, rules._replace(left=names))
    )
    return pickle_call(call, rules._replace(left=left, more_globals=more_globals))


def rebuilt(pickled: bytes) -> BaseException | None:
    """Unpickles a rank's own exception, for a `__cause__`."""
    try:
        error = unpack(pickled)
    except Exception:
        return None  # there is none, or its class is not known here; the failure's text has it
    return error if isinstance(error, BaseException) else None


def unpack(payload: bytes) -> Any:
    """Unpickles a rank's result or exception. Classes sent by value come back as the caller's own."""
    return pickle.loads(payload)


def take_result(payloads: dict[int, bytes], rank: int) -> Any:
    """Unpickles a rank's value and frees its payload. Gives None for another node's launcher's rank."""
    try:
        return unpack(payloads.pop(rank)) if rank in payloads else None
    except Exception as error:
        raise TypeError(
            f"the result of rank {rank} cannot be unpickled here ({type(error).__name__}: {error}). "
            "Return plain data, or tensors on a device that this process has."
        ) from error


def _explain(call: Call, rules: PicklingRules, error: Exception) -> str:
    """Names the argument or variable that cannot be pickled, which pickle's own error does not."""
    fn, args, kwargs = call
    name = getattr(fn, "__name__", type(fn).__name__)
    parts = [(f"argument {index + 1} of {name}", value) for index, value in enumerate(args)]
    parts += [(f"the argument {key!r} of {name}", value) for key, value in kwargs.items()]
    used = {key: value for key, value in _captured(fn).items() if key not in rules.left}
    parts += [(f"the variable {key!r}, which {name} uses,", value) for key, value in used.items()]
    what = next((what for what, value in parts if not _try(value, rules)[0]), f"the function {name}")
    return (
        f"{what} cannot be pickled ({error}). Pass plain data or tensors, "
        "and open files, locks and connections inside the function."
    )


def _captured(fn: object) -> dict[str, object]:
    import inspect

    try:
        found = inspect.getclosurevars(fn)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return {}
    return {**found.nonlocals, **found.globals}


def _try(value: object, rules: PicklingRules) -> tuple[bool, set[str]]:
    """Gives whether it can be pickled, and the globals that were left out on the way."""
    with CallPickler(io.BytesIO(), rules) as pickler:
        try:
            pickler.dump(value)
        except Exception:
            return False, pickler.met
    return True, pickler.met
