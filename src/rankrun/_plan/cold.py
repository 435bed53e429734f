"""Says why a job's ranks start with nothing preloaded, where that is known before they start."""

import sys

from rankrun._model.options import Options
from rankrun._model.program import Program


def why_cold(program: Program, options: Options) -> str:
    """Gives the reason as a clause, or "" if the ranks may be forked from a template."""
    if program.kind == "command":
        return "the program is a command, not Python code"
    if options.cold:
        return "--cold was given"
    if options.mpi_ranks:
        return "--mpi-ranks makes each rank an MPI task, which cannot be forked"
    return "" if sys.platform == "linux" else "forking after an import is safe only on Linux"
