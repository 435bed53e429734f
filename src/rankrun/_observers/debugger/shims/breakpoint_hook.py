"""Replaces `sys.breakpointhook`, since pdb's own prompt would find no terminal in a rank.

This is the debugger's part in a rank. It leaves a hook that the user has chosen alone, and imports pdb only
when a breakpoint is reached.
"""

import os
import sys
from typing import Any

from rankrun._rank.link import AgentLink

APPLIES_TO = "CPython 3.10 to 3.15"


def serve(link: AgentLink) -> None:
    def stop_here(*args: Any, **options: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            from rankrun._observers.debugger.shims import rank_pdb

            rank_pdb.set_trace(link, sys._getframe(1), options.get("header"), options.get("commands"))

    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = stop_here
