"""Stands in for torch.distributed.launch: `python -m rankrun.compat.launch`, or `main(args)`."""

import sys
from collections.abc import Sequence
from typing import Any

from rankrun._base.errors import UsageError
from rankrun.compat import torchrun

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """As rankrun.compat.torchrun.main, but without --use-env the script first gets --local-rank=N."""
    torchrun._call(args, _add_local_rank)


def _add_local_rank(values: dict[str, Any], rest: list[str]) -> list[str]:
    if values.get("use_env"):
        return rest
    if values.get("no_python"):
        raise UsageError("--no-python would hand the command --local-rank=N. Add --use-env.")
    return [rest[0], "--local-rank=${local_rank}", *rest[1:]]


if __name__ == "__main__":
    sys.exit(torchrun._command(_add_local_rank))
