"""Reads and sets fairseq's distributed fields, on a whole config, its section or a flat namespace."""

import os
import sys
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._environ.gpus import visible_gpus
from rankrun._environ.job_variables import number


class Mismatch(UsageError, AssertionError):
    """A contradiction that fairseq finds with an assert, so callers may catch AssertionError."""


class Fields:
    """Reads a missing field as its default."""

    def __init__(self, cfg: Any) -> None:
        self._section = _part(cfg, "distributed_training")
        self._common = _part(cfg, "common")
        self._model, self._checkpoint = _part(cfg, "model"), _part(cfg, "checkpoint")

    @property
    def method(self) -> str | None:
        method: str | None = self.get("distributed_init_method")
        return method

    @property
    def world_size(self) -> int:
        return self.count("distributed_world_size", max(self.gpus, 1), lowest=1)

    @property
    def rank(self) -> int:
        return self.count("distributed_rank", 0)

    @property
    def port(self) -> int | None:
        """The port, or None for fairseq's 0 and -1."""
        given = self.get("distributed_port", -1)
        if str(given).startswith("-") and whole_number(str(given)[1:]) is not None:
            return None
        if (port := self.count("distributed_port", 0)) > 65535:
            raise UsageError(f"distributed_port must be at most 65535, not {port}.")
        return port or None

    @property
    def device(self) -> int:
        told = number(os.environ, "LOCAL_RANK") if os.environ.get("LOCAL_RANK") else 0
        alias = whole_number(str(self.get("local_rank")))
        return self.count("device_id", told if alias is None else alias)

    @property
    def gpus(self) -> int:
        return 0 if self.general("cpu") else machine_gpus()

    def get(self, name: str, default: Any = None) -> Any:
        value = getattr(self._section, name, None)
        return default if value is None else value

    def general(self, name: str) -> Any:
        return getattr(self._common, name, None) or self.get(name)

    def count(self, name: str, default: int, lowest: int = 0) -> int:
        given = self.get(name, default)
        value = whole_number(str(given).strip())
        if value is None or value < lowest:
            raise UsageError(f"{name} must be a whole number, {lowest} or more, not {given!r}.")
        return value

    def set(self, **values: object) -> None:
        _assign(self._section, values)

    def take_rank(self, rank: int) -> None:
        self.set(distributed_rank=rank)
        if int(getattr(self._model, "base_layers", None) or 0) > 0:  # each rank saves its own experts
            _assign(self._checkpoint, {"checkpoint_suffix": f"-rank-{rank}"})

    def complete(self) -> None:
        """Adds the fields that callers read afterwards."""
        self.set(distributed_world_size=self.world_size, distributed_rank=self.rank, device_id=self.device)
        defaults = {"distributed_init_method": None, "distributed_port": -1, "distributed_no_spawn": False}
        self.set(**{name: value for name, value in defaults.items() if self.get(name) is None})


def machine_gpus() -> int:
    torch = sys.modules.get("torch")  # which knows best, but is slow to import
    return int((torch and torch.cuda.device_count()) or len(visible_gpus(os.environ)))


def _assign(part: Any, values: dict[str, object]) -> None:
    if type(part).__module__.partition(".")[0] == "omegaconf":
        with sys.modules["omegaconf"].open_dict(part):  # or it refuses a new key
            part.update(values)
        return
    for name, value in values.items():
        setattr(part, name, value)


def _part(cfg: Any, name: str) -> Any:
    part = getattr(cfg, name, None)
    return cfg if part is None or isinstance(part, int | str) else part
