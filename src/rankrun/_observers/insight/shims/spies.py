"""Hears of backward passes, of DistributedDataParallel's inputs and of a DataLoader's batches.

torch has no hooks for these but the global ones on modules, which slow every layer and which dynamo guards.
So this wraps a few small functions that torch calls at those moments, and reads their callers' variables.
None of them communicates, and only a loader's run code of the program's.
"""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from rankrun._observers.insight.shims import eager

APPLIES_TO = "torch 2.6 to 2.16"

GATE = SimpleNamespace(is_open=True)  # while it is closed, nothing that comes at every step is told


def on_backward(callback: Callable[[Any], object]) -> None:
    """Calls back before each backward pass that is not within another, with the tensor that it starts at."""

    def patch(_: ModuleType) -> None:
        current_task = sys.modules["torch"]._C._current_graph_task_id

        def beginning(outputs: Any, _: object) -> None:
            if sys._getframe(eager.CALLER).f_code.co_name == "backward" and current_task() < 0:
                callback(outputs[0])

        _spy(sys.modules["torch.autograd"], "_make_grads", beginning, GATE)

    eager.when_loaded("torch.autograd", patch)


def on_ddp(made: Callable[[Any], object], forward: Callable[[Any, object], object]) -> None:
    """Calls back with each new model, and with its inputs where the gradients are to be reduced.

    A copy does not count as new, since one rank alone may make it.
    """

    def making(model: object, _: object) -> None:
        if sys._getframe(eager.CALLER).f_code.co_name == "__init__":
            made(model)

    def preparing(*_: object) -> None:
        variables = sys._getframe(eager.CALLER).f_locals
        forward(variables["self"], (*variables["inputs"], *variables["kwargs"].values()))

    def patch(module: ModuleType) -> None:
        _spy(module.DistributedDataParallel, "_ddp_init_helper", making)
        _spy(module.dist.Reducer, "prepare_for_forward", preparing, GATE)

    eager.when_loaded("torch.nn.parallel.distributed", patch)


def on_loader(
    began: Callable[[Any], object],
    drawn: Callable[[Any, Any], object],
    loaded: Callable[[Any, Any], object],
    exhausted: Callable[[Any], object],
) -> None:
    """Calls back with an iterator at each stage of an epoch. A beginning may be told twice.

    `drawn` also gets a batch's indices, and `loaded` the batch as the program gets it.
    """

    def patch(module: ModuleType) -> None:
        iterators = module._BaseDataLoaderIter
        for name in ("__init__", "_reset"):  # persistent workers keep their iterator
            _spy(iterators, name, lambda iterator, _: began(iterator))
        _spy(iterators, "_next_index", drawn, GATE, exhausted)
        _spy(iterators, "__next__", loaded, GATE)

    eager.when_loaded("torch.utils.data.dataloader", patch)


def sources_of(iterator: Any) -> tuple[Any, Any]:
    """Returns its dataset, and the sampler that gives each batch's indices."""
    return iterator._dataset, iterator._index_sampler


def _spy(owner: object, name: str, *hearers: Any) -> None:
    setattr(owner, name, eager.followed_by(getattr(owner, name), *hearers))
