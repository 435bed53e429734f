"""Which uses of known libraries bear on preloading."""

import ast

from rankrun._plan.warmth import libraries
from rankrun._plan.warmth.outlook import Outlook

ENVIRONMENTS = ("os.environ", "os.environb")
# Their first argument is the variable's name.
SETTERS = ("os.putenv", "os.unsetenv", "os.environ.setdefault", "os.environ.pop", "os.environ.__setitem__")
IMPORTERS = ("builtins.__import__", "importlib.import_module", "importlib.__import__")

_IMPORT_SYSTEM = ("sys.path", "sys.modules", "sys.meta_path", "sys.path_hooks")
_READING_METHODS = ("get", "copy", "items", "keys", "values", "index", "count", "__contains__", "__getitem__")
_SET_ANYTHING = ("load_dotenv", "hydra.main", "patch.dict", "os.putenv", "os.unsetenv", "os.__dict__")
_RUN_ANYTHING = (*IMPORTERS, "builtins.exec", "runpy.run_path", "runpy.run_module", "importlib.reload")
_LOAD_ANYTHING = ("importlib.util.module_from_spec", "importlib.machinery.SourceFileLoader")
_ALTER_IMPORTS = (
    *("os.chdir", "os.fchdir", "contextlib.chdir", "site.addsitedir", "sys.setdlopenflags"),
    *("os.sched_setaffinity", "ctypes.CDLL", "ctypes.PyDLL", "ctypes.cdll"),
)
_PATCHABLE = ("os", "sys", "builtins")
_SAFE_TO_ASSIGN = ("sys.argv", "sys.excepthook", "sys.tracebacklimit", "sys.dont_write_bytecode")


def use(outlook: Outlook, dotted: str, where: str, *, own: bool) -> None:
    """It is called, or handed to code that may call it."""
    owner, _, method = dotted.rpartition(".")
    if owner in ENVIRONMENTS or owner in _IMPORT_SYSTEM:
        if method not in _READING_METHODS:
            alter(outlook, owner, where)
    elif dotted.endswith(_SET_ANYTHING):
        outlook.sets(None, where)
    elif dotted in _RUN_ANYTHING or dotted in _LOAD_ANYTHING:
        # Libraries do this all the time, to load their own parts.
        outlook.changes(f"runs code that cannot be read ahead {where}", unknown=own)
    elif dotted in _ALTER_IMPORTS or owner in _ALTER_IMPORTS:
        outlook.changes(f"calls {dotted} {where}")
        outlook.knows_path &= not dotted.endswith("dir")
    elif own and dotted == "rankrun.init" and outlook.init_is_torch:
        outlook.imports("torch.distributed", certain=False)
    elif own and owner == "transformers":
        outlook.imports(owner, method, certain=False)  # it loads its parts when they are first named
    if libraries.needs_dynamo(dotted):
        outlook.wants_dynamo = True


def installs(function: str, call: ast.Call) -> bool:
    """As a script for a hosted service does, to upgrade a library before it imports it."""
    return function.startswith(("subprocess.", "os.system")) and "install" in ast.unparse(call)


def hand_over(outlook: Outlook, dotted: str, where: str) -> None:
    """It goes to code that may change it, under a name that is not followed."""
    alter(outlook, "os.environ" if dotted == "os" else dotted, where)


def alter(outlook: Outlook, dotted: str, where: str) -> None:
    """Its items are changed."""
    if dotted in ENVIRONMENTS:
        outlook.sets(None, where)
    elif dotted in _IMPORT_SYSTEM:
        outlook.changes(f"changes {dotted} {where}")
        outlook.knows_path &= dotted == "sys.modules"


def assign(outlook: Outlook, dotted: str, where: str) -> None:
    alter(outlook, dotted, where)
    if dotted.rpartition(".")[0] in _PATCHABLE and dotted not in _SAFE_TO_ASSIGN:
        outlook.changes(f"replaces {dotted} {where}")
