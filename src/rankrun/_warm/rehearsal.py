"""Does in a scout what the rank of a function or a test will do, as far as that needs no other rank."""

import sys
from binascii import a2b_base64
from collections.abc import Callable
from functools import partial
from importlib import import_module

from rankrun._model.program import PreloadPlan
from rankrun._rank.program import load
from rankrun._warm.shims import absent_group


def rehearse(plan: PreloadPlan, end: Callable[[str], object]) -> None:
    """Makes the call if the plan has it, and else imports the modules that its pickle names."""
    if "rankrun._rank.group.meeting" in sys.modules:
        absent_group.on_use(partial(end, "uses its process group"))
    header = a2b_base64(plan.script)
    if plan.data:
        function, args, kwargs = load("rankrun._rank.function:load_call")(header + a2b_base64(plan.data))
        function(*args, **kwargs)
    else:
        load("rankrun._rank.top_level:run")(header)
        for module in plan.guesses:
            import_module(module)
        end("has begun")
