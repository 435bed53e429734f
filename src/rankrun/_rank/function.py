"""Runs the function of Launcher.run in a rank, and sends its value back.

The caller's own definitions arrive by value, since a notebook's or a script's cannot be imported here. The
rank makes them look as if they had been, to pickle, to tracebacks and to the workers that it spawns. Where it
has run the script's top level, they join what that has made.
"""

import io
import pickle
from types import FunctionType
from typing import Any

from rankrun._rank import pickles, top_level
from rankrun._rank.group import start_group
from rankrun._rank.link import AgentLink
from rankrun._rank.shims.forking_pickler import reduce_when_spawning
from rankrun._rank.shims.python_frames import remember_source
from rankrun._shipping import relocation
from rankrun._wire.calls import FunctionReturned

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")


def call(link: AgentLink) -> None:
    """Waits for the call, starts the group and runs the function. It is the rank's entry."""
    order, payload = link.hear()
    start_group(link, order.backend)
    function, args, kwargs = load_call(payload)
    del payload  # a second copy of the arguments
    value = function(*args, **kwargs)
    try:
        result = pickles.pickle_value(value)
    except Exception as error:
        raise TypeError(
            f"the function's result cannot be pickled ({error}). "
            "Return plain data or tensors, without open files, locks or process groups."
        ) from None
    link.say(FunctionReturned(), relocation.of_this_rank().back.in_pickle(result))


def load_call(payload: bytes) -> tuple[Any, Any, Any]:
    """Returns the function, arguments and keywords that _launcher/packing.py packed."""
    pickled = payload[top_level.run(payload) :]
    unpickler = pickle.Unpickler(io.BytesIO(relocation.of_this_rank().in_pickle(pickled)))
    try:
        function, args, kwargs, more_globals = unpickler.load()
        by_value, bound, sources = unpickler.load()
    except Exception as error:
        raise TypeError(
            f"the function or an argument cannot be unpickled in a rank ({type(error).__name__}: {error}). "
            "Pass plain data or tensors, and check that the ranks can import what the function uses."
        ) from error
    top_level.lay_over(more_globals)
    _install(by_value, bound)
    _pass_on_to_workers(by_value)
    for file, lines in sources.items():
        if lines:  # a notebook's cell has no file, and another node may lack one
            remember_source(file, lines)
    return function, args, kwargs


def _install(by_value: dict[int, object], bound: dict[str, object]) -> None:
    """Puts the caller's definitions in __main__, where plain pickle, and so torch.save, looks."""
    for key, item in by_value.items():
        if isinstance(item, type):
            pickles.sent_classes[key] = item
        name = getattr(item, "__qualname__", "")
        if item.__module__ == "__main__" and name.isidentifier():
            top_level.main_namespace().setdefault(name, item)
    top_level.main_namespace().update(bound)


def _pass_on_to_workers(by_value: dict[int, object]) -> None:
    """Sends these by value to a spawned process too, such as a DataLoader's, which cannot import them."""
    known = {id(item) for item in by_value.values()}

    def reduce(pickler: object, item: Any) -> Any:
        if id(item) in getattr(pickler, "sent", ()):
            return NotImplemented
        import cloudpickle

        if isinstance(item, FunctionType) and item.__module__ in _POOLS:
            # Its tasks will name them. In one pickle they share their globals, as an initializer needs.
            named = list(pickles.bound_in_main(by_value.values()).values())
            try:
                data = cloudpickle.dumps((item, named))
            except Exception:  # a global cannot be pickled. No task may need it, or the worker makes its own
                vars(pickler)["sent"] = {id(each) for each in named if top_level.name_of(each)}
            else:
                vars(pickler)["sent"] = set(map(id, named))
                return _arrive_in_worker, (data,)
        if id(item) not in known:
            return NotImplemented
        try:
            return _arrive_in_worker, (cloudpickle.dumps((item, [item])),)
        except Exception:
            if top_level.name_of(item):
                return NotImplemented
            raise

    reduce_when_spawning(reduce)


def _arrive_in_worker(data: bytes) -> object:
    item, definitions = pickle.loads(data)
    mains = [
        each for each in definitions if each.__module__ == "__main__" and each.__qualname__.isidentifier()
    ]
    top_level.main_namespace().update({each.__qualname__: each for each in mains})
    return item
