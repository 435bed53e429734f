"""Pickles a rank's values and exceptions, so that they reach the caller as instances of its own classes."""

import io
import pickle
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from rankrun._rank import top_level
from rankrun._shipping.relocation import as_one_text
from rankrun._wire.frames import MAX_PAYLOAD

# Classes that the caller sent by value, by their id there. They return as references to the
# originals, since cloudpickle would otherwise overwrite the originals' methods with copies.
sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def sent_class(key: int) -> type:
    """Returns the original of a class. Pickles name this function, so it runs in the caller."""
    return sent_classes[key]


def bound_in_main(definitions: Iterable[Any]) -> dict[str, Any]:
    """Picks those that their own name stands for in __main__, as a decorated function's does not."""
    namespace = top_level.main_namespace()
    return {name: it for it in definitions if namespace.get(name := getattr(it, "__qualname__", "")) is it}


def pickle_value(value: object) -> bytes:
    import cloudpickle

    keys = {id(cls): key for key, cls in sent_classes.items()}

    class ResultPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            if id(item) in keys:
                return sent_class, (keys[id(item)],)
            if issubclass(type(item), type | FunctionType) and (name := top_level.name_of(item)):
                return top_level.definition, (name,)
            return as_one_text(item) or super().reducer_override(item)

    buffer = io.BytesIO()
    ResultPickler(buffer).dump(value)
    return buffer.getvalue()


def pickle_exception(error: BaseException) -> bytes:
    """Returns no bytes if the exception is huge, or would not come back the same."""
    cls = type(error)
    sent = cls in sent_classes.values() or top_level.name_of(cls)
    if isinstance(error, SystemExit) or (cls.__module__ == "__main__" and not sent):
        return b""  # the caller has another __main__
    for form in (error, _WithoutInit(error)):
        try:
            data = pickle_value(form) if sent or sent_classes else pickle.dumps(form)
            if len(data) > MAX_PAYLOAD:
                break
            copy = pickle.loads(data)
            if type(copy) is cls and str(copy) == str(error):
                return data
        except Exception:
            continue
    return b""


class _WithoutInit:
    """Pickles an exception whose __init__ takes other arguments than it passes to its base."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_exception, (type(self._error), self._error.args), vars(self._error)


def _bare_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return cls.__new__(cls, *args)
