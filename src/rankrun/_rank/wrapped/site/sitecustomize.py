"""Runs at the start of every Python below a --no-python command, and then gives way to the user's own.

That may be any Python, even 2.7, so this file has only the plainest syntax.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_position = [os.path.abspath(entry) for entry in sys.path].index(_here)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.hexversion >= 0x030A0000 and sys.implementation.name == "cpython":
    from importlib.machinery import SourceFileLoader

    # By its path, since to import it would give the program a rankrun that it may not have.
    _file = os.path.join(os.path.dirname(os.path.dirname(_here)), "shims", "wrapped_python.py")
    _loader = SourceFileLoader("rankrun._rank.shims.wrapped_python", _file)
    _hooks = type(sys)(_loader.name)
    _loader.exec_module(_hooks)
    _hooks.install(_here, _position)

# If there is no other, the site module takes this import's error to mean just that, and says nothing.
_this = sys.modules.pop(__name__)  # Python 2 empties a module that nobody holds
__import__(__name__)
