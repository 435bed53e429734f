"""Lets fairseq 0.12.2 and its Hydra be imported. Python 3.11 refuses their configs as fields' defaults."""

import dataclasses

_dataclass = dataclasses.dataclass


def dataclass(cls=None, /, **options):
    if cls is None:
        return lambda cls: dataclass(cls, **options)
    if cls.__module__.startswith(("fairseq", "hydra")):
        cls.__hash__ = object.__hash__  # which is how Python tells a default that may be shared
    return _dataclass(cls, **options)


dataclasses.dataclass = dataclass
