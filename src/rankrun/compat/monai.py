"""Stands in for DistCall, DistTestCase and TimedCall of MONAI's tests/test_utils.py."""

import functools
import importlib.util
import os
import unittest
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rankrun._base.errors import UsageError
from rankrun._base.lazy import importing
from rankrun._environ.gpus import visible_gpus
from rankrun._environ.job_variables import number
from rankrun._model.options import Options
from rankrun._plan.options import checked
from rankrun._testing.unittest import bodies as _bodies
from rankrun.compat._monai import DEFAULT_TIMEOUT as _DEFAULT_TIMEOUT

__all__ = ["DistCall", "DistTestCase", "TimedCall"]
__unittest = True  # hides this module's frames in unittest's tracebacks

_Function = TypeVar("_Function", bound=Callable[..., Any])
_VARIABLES = {"OMP_NUM_THREADS": "1", "TORCH_NCCL_BLOCKING_WAIT": "1"}
_PRELOAD = ["torch.distributed", __name__, "rankrun.compat._monai.rank"]
_VERBOSE = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL"}


class DistTestCase(unittest.TestCase):
    """A TestCase that can be pickled while it runs."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_outcome"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_outcome": None, **state})


class DistCall:
    """Runs a test on `nproc_per_node` ranks, with the group started unless `init_method` is "no_init".

    `setUp` and `tearDown` run once, in the caller. `timeout` bounds each collective, not the test. For
    several nodes, run the test on each with one `master_addr` and `master_port`, and its own `node_rank` or
    NODE_RANK. `daemon` and `method` have no effect.
    """

    def __init__(
        self,
        nnodes: int = 1,
        nproc_per_node: int = 1,
        master_addr: str = "localhost",
        master_port: int | None = None,
        node_rank: int | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
        init_method: str | None = None,
        backend: str | None = None,
        daemon: bool | None = None,
        method: str | None = "spawn",
        verbose: bool = False,
    ) -> None:
        self.nnodes, self.nproc_per_node = int(nnodes), int(nproc_per_node)
        if self.nnodes < 1 or self.nproc_per_node < 1:
            raise UsageError(
                f"nnodes and nproc_per_node must be at least 1, not {nnodes} and {nproc_per_node}."
            )
        if node_rank is None:
            node_rank = number(os.environ, "NODE_RANK") if os.environ.get("NODE_RANK") else 0
        self.node_rank = int(node_rank)
        self.master_addr, self.master_port = master_addr, master_port
        self.timeout = _seconds("timeout", timeout)
        self.init_method, self.backend, self.verbose = init_method, backend, verbose
        self.daemon, self.method = daemon, method

    def __call__(self, obj: _Function) -> _Function:
        if reason := self._reason_to_skip():
            return unittest.skip(reason)(obj)

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            __tracebackhide__ = True
            with importing():
                from rankrun.compat._monai import jobs, rank

            variables = {**(_VERBOSE if self.verbose else {}), "MASTER_ADDR": self.master_addr}
            group = rank.Group(self.backend, self.init_method, self.timeout, variables)
            jobs.distributed(obj, args, kwargs, group, self._options())

        return _wrapping(obj, run)

    def _reason_to_skip(self) -> str:
        if not importlib.util.find_spec("torch"):
            return "torch.distributed is not installed"
        if 0 < (gpus := len(visible_gpus(os.environ))) < self.nproc_per_node:
            import torch

            if torch.cuda.is_available():
                return f"needs {self.nproc_per_node} GPUs, and this machine has {gpus}"
        return ""

    def _options(self) -> Options:
        port = None if self.master_port is None else int(self.master_port)
        options = Options(master_port=port, env=_VARIABLES, preload=_PRELOAD, leftovers="kill")
        if self.nnodes == 1:
            address = None if self.master_addr in ("localhost", "127.0.0.1") else self.master_addr
            return checked(options._replace(n=self.nproc_per_node, master_addr=address))
        if not port:
            raise UsageError(
                f"{self.nnodes} nodes need a port that they agree on. Give DistCall a master_port."
            )
        if self.node_rank >= self.nnodes:
            raise UsageError(f"node_rank or NODE_RANK must be below {self.nnodes}, not {self.node_rank}.")
        return options._replace(
            nnodes=self.nnodes,
            node_rank=self.node_rank,
            nproc_per_node=self.nproc_per_node,
            master_addr=self.master_addr,
            start_timeout=self.timeout,
        )


class TimedCall:
    """Runs a function or a test in a child process, and returns its result.

    Past `seconds` it raises multiprocessing.TimeoutError: at once, or with `force_quit=False` when the child
    has finished. A failure of the child raises RuntimeError. `daemon` and `method` have no effect.
    """

    def __init__(
        self,
        seconds: float = 60.0,
        daemon: bool | None = None,
        method: str | None = "spawn",
        force_quit: bool = True,
        skip_timing: bool = False,
    ) -> None:
        self.timeout_seconds = float("inf") if seconds is None else _seconds("seconds", seconds)
        self.daemon, self.method = daemon, method
        self.force_quit, self.skip_timing = force_quit, skip_timing

    def __call__(self, obj: _Function) -> _Function:
        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            __tracebackhide__ = True
            with importing():
                from rankrun.compat._monai import jobs

            return jobs.timed(obj, args, kwargs, self.timeout_seconds, self.force_quit)

        return obj if self.skip_timing else _wrapping(obj, run)


def _wrapping(body: _Function, run: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> _Function:
    @functools.wraps(body)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run(args, kwargs)

    _bodies.attach(wrapper, body)
    return cast(_Function, wrapper)


def _seconds(name: str, value: float) -> float:
    if not value >= 0:
        raise UsageError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
    return float(value)
