"""Points a rank's `breakpoint()` at the debugger, whose imports wait until one is reached."""

import os
import sys
from typing import Any

from rankrun._rank.link import AgentLink


def serve(link: AgentLink) -> None:
    def stop_here(*args: Any, **options: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            from rankrun._observers.debugger import prompt

            prompt.set_trace(link, sys._getframe(1), options.get("header"))

    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = stop_here
