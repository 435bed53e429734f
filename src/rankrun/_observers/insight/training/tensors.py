"""Reads a little of the program's tensors, and never waits for a GPU while the program runs."""

import ctypes
import sys
import time
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

from rankrun._observers.insight.shims import parallel

torch: Any = sys.modules["torch"]
_T = TypeVar("_T")

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_PARAMETERS = 512
_WIDTH, _DEPTH = 16, 3  # of the containers in a batch that are looked into
_LAST_WAIT = 0.3  # seconds, since a collective that can no longer end may hold the GPU up


def readable(value: Any) -> Any:
    """Returns this rank's numbers, or None for what is lazy, fake, sparse or on another kind of device."""
    if type(value) not in _PLAIN and type(value := parallel.own_part(value)) not in _PLAIN:
        return None
    is_dense = value.layout is torch.strided and not value.is_nested and not value.is_quantized
    return value if is_dense and (value.is_cpu or value.is_cuda) and value.numel() else None


def tensors_in(batch: object, depth: int = _DEPTH) -> list[Any]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    if isinstance(batch, (list, tuple)):
        items: Iterable[object] = batch
    elif isinstance(batch, dict):  # another mapping may load what is asked of it
        items = dict.values(batch)
    elif isinstance(batch, UserDict):  # as a tokenizer gives
        items = batch.data.values()
    else:
        return []
    found = []
    for item in islice(items, _WIDTH if depth else 0):
        if isinstance(item, torch.Tensor):
            found.append(item)
        else:
            found += tensors_in(item, depth - 1)
    return found[:_WIDTH]


def some(parameters: Sequence[_T]) -> Sequence[_T]:
    """Picks evenly, so that the cost of a check has a bound."""
    return parameters[:: len(parameters) // _MOST_PARAMETERS + 1]


def sample(tensor: Any, count: int = 256) -> Any:
    """Returns about so many elements. The stride is odd, so that they lie in different columns."""
    flat = tensor.detach().reshape(-1)
    return flat[:: flat.numel() // count | 1] if flat.numel() > 2 * count else flat


def is_deferred(tensor: Any) -> bool:
    """Whether to read it now would wait for a GPU."""
    return not tensor.is_cpu


class Reader:
    """Hands results to callbacks in the order in which they were asked for, once they are on the host."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[list[Any], list[Any], Callable[[list[Any]], object]]] = deque()

    def read(self, tensors: Sequence[Any], done: Callable[[list[Any]], object]) -> None:
        """Calls back with a copy of each flat tensor as it is now. Those of a kind travel together."""
        kinds: dict[object, list[int]] = {}
        for index, tensor in enumerate(tensors):
            kinds.setdefault((tensor.device, tensor.dtype), []).append(index)
        copies: list[Any] = [None] * len(tensors)
        events = []
        for indices in kinds.values():
            parts = [tensors[index] for index in indices]
            whole = torch.cat(parts)
            if is_deferred(whole):
                whole, event = _begin_copy(whole)
                events.append(event)
            for index, copy in zip(indices, whole.split([part.numel() for part in parts]), strict=True):
                copies[index] = copy
        self.waiting.append((events, copies, done))
        self.poll()

    def poll(self) -> None:
        while self.waiting and all(event.query() for event in self.waiting[0][0]):
            _, copies, done = self.waiting.popleft()
            done(copies)

    def finish(self) -> None:
        """Waits a moment for the rest, when the program has ended or failed."""
        deadline = time.monotonic() + _LAST_WAIT
        while self.waiting and time.monotonic() < deadline:
            time.sleep(0.001)
            self.poll()


def bytes_of(copy: Any) -> bytes:
    """Takes a tensor that a Reader has given. torch's own way needs NumPy, which has no bfloat16."""
    return ctypes.string_at(copy.data_ptr(), copy.nbytes)


def _begin_copy(tensor: Any) -> tuple[Any, Any]:
    """Returns the copy, which torch makes in pinned memory, and an event that says when it is whole."""
    return tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()
