"""Stands in for torch.distributed.launch: `python -m rankrun.compat.launch`, or `main(args)`."""

import sys
from collections.abc import Sequence

from rankrun.compat._torchrun import command_line

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """As rankrun.compat.torchrun.main, but without --use-env the script first gets --local-rank=N."""
    command_line.as_function(args, legacy=True)


if __name__ == "__main__":
    sys.exit(command_line.as_command(legacy=True))
