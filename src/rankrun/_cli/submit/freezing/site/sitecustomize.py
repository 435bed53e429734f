"""Makes this Python read the files that were submitted, and then gives way to the user's own sitecustomize.

It may be any Python, even 2.7 or one without rankrun, so the syntax is plain and all it needs lies beside it.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.hexversion >= 0x030A0000:
    from importlib.machinery import SourceFileLoader

    _modules = []
    for _name in ("snapshot", "python_files"):
        _loader = SourceFileLoader("rankrun_frozen_" + _name, os.path.join(_here, _name + ".py"))
        _modules.append(type(sys)(_loader.name))
        # torch.compile imports the module of each function that it meets, as in a call of os.path.exists.
        sys.modules[_loader.name] = _modules[-1]
        _loader.exec_module(_modules[-1])
    _modules[1].install(_modules[0].FrozenFiles(_here))

# If there is no other, the site module takes this import's error to mean just that, and says nothing.
_this = sys.modules.pop(__name__)  # Python 2 empties a module that nobody holds
__import__(__name__)
