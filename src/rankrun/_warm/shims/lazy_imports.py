"""Tells what a `lazy import` stands for, without importing that.

Python puts the real thing in its place at the first use, which looks like a patch of the module. Its only
method does the import, so this reads the name from its repr.
"""

import sys
import types

from rankrun._warm.origins import namespace

APPLIES_TO = "CPython 3.15"

_LAZY = getattr(types, "LazyImportType", None)


def stands_for(lazy: object, value: object) -> bool:
    if type(lazy) is not _LAZY:
        return False
    name = repr(lazy).split("'")[1]
    module, _, attribute = name.rpartition(".")
    # `import a.b` binds a, and `from a import b` may mean a module or any other variable.
    loaded = (sys.modules.get(each, lazy) for each in (name, name.partition(".")[0]))
    return any(value is it for it in (*loaded, namespace(sys.modules.get(module)).get(attribute, lazy)))
