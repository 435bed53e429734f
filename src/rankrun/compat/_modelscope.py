"""Runs in each rank of a ModelScope test. Ranks that another launcher started answer through files."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rankrun._environ.placement import current
from rankrun._rank import failure, function, pickles
from rankrun._rank.first_error import first_error
from rankrun._wire.messages import Failed

# It ignores its arguments, such as --local-rank, and finds the rest beside itself.
SCRIPT = """\
import pathlib, sys

if __name__ == "__main__":
    sys.path += [entry for entry in {path} if entry not in sys.path]
    from rankrun.compat._modelscope import serve

    serve(pathlib.Path(__file__).absolute().parent)
"""
CALL = "call.pkl"


class Heard(NamedTuple):
    results: dict[int, bytes]
    failures: list[tuple[Failed, bytes]]  # with the pickled exception; those that are no mere symptom first


def call(
    func: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], all_ranks: bool
) -> object:
    result = func(*args, **kwargs)
    return result if all_ranks or _rank() == 0 else None  # the others' need not be picklable


def serve(folder: Path) -> None:
    try:
        wrapped, args, _ = function.load_call((folder / CALL).read_bytes())
        _save(folder, "result", pickles.pickle_value(wrapped(*args)))
    except BaseException as error:
        if failure.exit_code(error):
            told = failure.describe(_rank(), error), pickles.pickle_exception(first_error(error))
            _save(folder, "failure", pickle.dumps(told))
        raise


def hear(folder: Path) -> Heard:
    results = {int(file.suffix[1:]): file.read_bytes() for file in folder.glob("result.*")}
    failures = [pickle.loads(file.read_bytes()) for file in folder.glob("failure.*")]
    return Heard(results, sorted(failures, key=lambda pair: (bool(pair[0].symptom), pair[0].rank)))


def _save(folder: Path, kind: str, data: bytes) -> None:
    draft = folder / f".{os.urandom(8).hex()}"  # the launcher may stop this rank at any moment
    draft.write_bytes(data)
    draft.replace(folder / f"{kind}.{_rank()}")


def _rank() -> int:
    dist = sys.modules.get("torch.distributed")
    return int(dist.get_rank()) if dist and dist.is_available() and dist.is_initialized() else current().rank
