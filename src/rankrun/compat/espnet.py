"""Stands in for espnet2.bin.launch: `python -m rankrun.compat.espnet [flags] -- trainer...`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from rankrun._base.errors import UsageError
from rankrun.compat._espnet import flags as _flags
from rankrun.compat._espnet import launch as _launch
from rankrun.compat._espnet import modes as _modes

__all__ = ["get_parser", "main"]


def get_parser() -> argparse.ArgumentParser:
    """A parser with all of launch.py's flags."""
    return _flags.make_parser("python -m rankrun.compat.espnet")


def main(cmd: Sequence[str | os.PathLike[str]] | None = None) -> None:
    """Run the job that these arguments, or else the command line's, describe.

    Raises RuntimeError, with the end of the log, if it fails, and ValueError for a malformed request.
    """
    words = None if cmd is None else [os.fsdecode(word) for word in cmd]
    _launch.launch(_modes.Request(get_parser().parse_args(words)))


def _status() -> int:
    try:
        main()
    except (RuntimeError, UsageError) as error:
        print(error if "\n" in str(error) else f"rankrun: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(_status())
