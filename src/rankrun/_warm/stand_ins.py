"""Lets a scout pass the import of a library that only ranks can import, without running it.

Such an import usually has an effect, which would end the scout before the program's other imports. So where a
template has seen it change nothing outside itself, the scout gets an empty module, and ends at its first use.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from opcode import opmap
from types import ModuleType
from typing import Any, NoReturn

from rankrun._warm.origins import lineage

_USES = "getattribute setattr call bool iter len getitem contains eq hash str repr format index or add"


def put_in_place(name: str, is_fit: Callable[[str], bool], on_use: Callable[[], NoReturn]) -> None:
    """Puts stand-ins in sys.modules for this module, and for those of its packages that are not fit."""
    value = type("StandIn", (), {f"__{use}__": lambda *_, **__: on_use() for use in _USES.split()})()

    class StandInModule(ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            frame = sys._getframe(1)
            is_import = frame.f_code.co_code[frame.f_lasti] == opmap["IMPORT_FROM"]
            is_machinery = frame.f_code.co_filename.startswith("<frozen importlib")
            return value if (is_import or is_machinery) and attribute != "__all__" else on_use()

    for each in lineage(name):
        if each not in sys.modules and is_fit(each):
            __import__(each)
        elif each not in sys.modules:
            module = sys.modules[each] = StandInModule(each)
            module.__spec__, module.__path__ = ModuleSpec(each, None), []
