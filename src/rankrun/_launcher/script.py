"""Finds whether ranks may run the top level of the caller's script, and compiles it for them.

They may if the call comes from behind a `__main__` guard. That is seen from the line that the script has
reached, since a guard somewhere in the file says nothing of a call above or below it.
"""

import functools
import marshal
import sys
import threading
import warnings
from types import CodeType, FrameType

from rankrun._launcher import guards
from rankrun._rank import top_level
from rankrun._rank.stack import outwards
from rankrun._rank.top_level import Script

_has_launched_unguarded = False  # then the top level would launch again, whatever guards a later call


def guarded_script(*, whole: bool = False) -> Script | None:
    """Call it for every launch. Unless it is to be `whole`, the script ends where the caller now is."""
    global _has_launched_unguarded
    if top_level.is_running:
        raise RuntimeError("a rank's copy of the script starts ranks too. Do so only below the guard.")
    if top_level.current:
        return top_level.current
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", "")
    if whole and main.__name__ == "__mp_main__" and main.__file__:  # multiprocessing has run it again here
        with open(main.__file__, "rb") as file:
            code = guards.without_guards(file.read(), file.name, None, whole=True)
        return Script(file.name, module, list(sys.argv), marshal.dumps(code), frozenset())
    # multiprocessing runs no package's __main__ either, so a pool's workers would lack its definitions.
    if not (frame := _top_frame()) or module.rpartition(".")[2] == "__main__":
        return None
    compiled = None if _has_launched_unguarded else _compiled(frame.f_code, frame.f_lineno, whole)
    if not compiled:
        _has_launched_unguarded = True
        return None
    return Script(frame.f_code.co_filename, module, list(sys.argv), *compiled)


def _top_frame() -> FrameType | None:
    """Gives the frame of the script's top level. A notebook's has no file of its own."""
    namespace = top_level.main_namespace()
    # In a variable, this function's own frame would be a cycle, which keeps the callers' arguments alive.
    found = [
        frame
        for frame in outwards(sys._current_frames().get(threading.main_thread().ident or 0))
        if frame.f_globals is namespace
        and (frame.f_code.co_name, frame.f_code.co_filename) == ("<module>", namespace.get("__file__"))
    ]
    return found[-1] if found and namespace["__name__"] == "__main__" else None


@functools.cache
def _compiled(running: CodeType, line: int, whole: bool) -> tuple[bytes, frozenset[str]] | None:
    if not (source := _source_of(running)):
        return None
    if not (unguarded := guards.without_guards(source, running.co_filename, line, whole=whole)):
        return None
    return marshal.dumps(unguarded), frozenset(guards.globals_made(running) - guards.globals_made(unguarded))


@functools.cache
def _source_of(running: CodeType) -> bytes | None:
    """Gives None if the file has been edited since the start, or is none."""
    try:
        with open(running.co_filename, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them at the start
            source = file.read()
            return source if compile(source, file.name, "exec", dont_inherit=True) == running else None
    except (OSError, SyntaxError, ValueError):
        return None
