"""What to preload for a pickled function. One that travels by value has bytecode, and often no source."""

import dis
import os
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from rankrun._model.options import Options
from rankrun._plan.warmth import libraries
from rankrun._plan.warmth.finding import SourceFinder
from rankrun._plan.warmth.outlook import Outlook
from rankrun._plan.warmth.walk import Walk

_MOST_REMEMBERED = 256
_RUN_ANYTHING = {"exec", "__import__", "import_module", "load_dotenv", "putenv", "unsetenv", "environb"}
_ALTER_IMPORTS = {"chdir", "addsitedir", "meta_path", "sched_setaffinity", "CDLL"}


class Contents(NamedTuple):
    """Of a pickle."""

    references: tuple[tuple[str, str], ...]  # a module, and a name in it or none
    code: tuple[CodeType, ...]


_remembered: dict[object, tuple[Outlook, dict[str, float]]] = {}


def foresee(contents: Contents, path: list[str], options: Options, cwd: str, *, group: bool) -> Outlook:
    key = (contents, tuple(path), options.python, options.envfile, options.framework, cwd, group)
    outlook, files = _remembered.get(key, (None, {}))
    if outlook is None or any(_modified(file) != time for file, time in files.items()):
        walk = Walk.through(SourceFinder(path, options, cwd), lambda walk: _read(contents, walk, group))
        outlook = walk.outlook
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = outlook, {file: _modified(file) for file in walk.modules.own_files}
    return outlook


def _modified(file: str) -> float:
    return os.path.getmtime(file) if os.path.exists(file) else 0


def _read(contents: Contents, walk: Walk, group: bool) -> None:
    outlook = walk.outlook
    if group and outlook.init_is_torch:
        outlook.imports("torch.distributed", certain=True)  # the group is made first
    values = [value for module, name in contents.references for value in walk.import_(module, name)]
    outlook.wants_dynamo |= any(libraries.needs_dynamo(value) for value in values if isinstance(value, str))
    walk.mention(values)
    for code in (inner for outer in contents.code for inner in _nested_code(outer)):
        where = f"(in {code.co_name})"
        names = set(code.co_names)
        outlook.wants_dynamo |= bool(names & libraries.NEED_DYNAMO) or names >= {"torch", "compile"}
        if names & _RUN_ANYTHING:
            outlook.sets(None, where)
        if names & _ALTER_IMPORTS or names >= {"sys", "path"}:
            outlook.changes(f"may change how modules load {where}")
            outlook.knows_path = False
        operations = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        module = ""
        for index, (operation, argument) in enumerate(operations):
            if operation == "IMPORT_NAME":
                module = argument if operations[index - 2][1] == 0 else ""  # its level, if relative
                if not module:
                    outlook.sets(None, where)
                elif operations[index - 1][1] is None:
                    outlook.wants_dynamo |= libraries.needs_dynamo(module)
                    walk.mention(walk.import_(module, certain=False))
                    module = ""
            elif operation == "IMPORT_FROM" and module:
                outlook.wants_dynamo |= libraries.needs_dynamo(module)
                walk.mention(walk.import_(module, argument, certain=False))
                if argument == "environ":  # under a name that is not followed
                    outlook.sets(None, where)
            elif argument == "environ" and operation.startswith("LOAD_") and operation != "LOAD_CONST":
                _use_environment(operations[index + 1 : index + 3], outlook, where)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _use_environment(following: list[tuple[str, object]], outlook: Outlook, where: str) -> None:
    (first, word), (second, other) = [*following, ("", None), ("", None)][:2]
    is_method = first in ("LOAD_ATTR", "LOAD_METHOD")
    if first == "CONTAINS_OP" or (is_method and word in ("get", "copy", "items", "keys", "values")):
        return
    if first.startswith("LOAD_") and not is_method and second in ("BINARY_SUBSCR", "BINARY_OP"):
        return
    if first == "LOAD_CONST" and second in ("STORE_SUBSCR", "DELETE_SUBSCR"):
        outlook.sets(str(word), where)
    elif is_method and word in ("setdefault", "pop") and second == "LOAD_CONST":
        outlook.sets(str(other), where)
    else:
        outlook.sets(None, where)
