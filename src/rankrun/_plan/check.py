"""Finds the mistakes that every rank would meet before its first line, so that they are told once."""

import os
import stat
import sys
import warnings

from rankrun._base.errors import UsageError
from rankrun._base.version import PYTHON
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._plan.finding import Finder, search_path


def check_program(program: Program, options: Options, cwd: str) -> None:
    """Raises UsageError if the program is missing, or is not valid Python."""
    if program.kind not in ("script", "module", "code"):
        return
    finder = Finder(search_path(program, options, cwd), options, cwd)
    if program.kind == "script":
        source = _read_script(program.target, cwd)
        if source is not None and finder.same_python:
            _check_syntax(source, program.target)
    elif program.kind == "code" and finder.same_python:
        _check_syntax(program.source(), "<string>")
    elif program.kind == "module" and finder.same_python:
        _check_module(program.target, finder)
    check_preload(options, finder)


def check_preload(options: Options, finder: Finder) -> None:
    """Raises UsageError if --preload names a package that the ranks do not have."""
    for name in options.preload if finder.same_python else ():
        if not finder.find(name.partition(".")[0]):
            raise UsageError(f"--preload names {name}, which {sys.executable} cannot find. Check the name.")


def _read_script(script: str, cwd: str) -> bytes | None:
    """Reads the script, or gives None if it is not a file of source code."""
    file = os.path.join(cwd, script)
    try:
        mode = os.stat(file).st_mode
        if stat.S_ISDIR(mode) and not any(os.path.exists(f"{file}/__main__.{end}") for end in ("py", "pyc")):
            raise UsageError(f"{script!r} is a folder with no __main__.py. Name a script inside it.")
        if stat.S_ISFIFO(mode):
            raise UsageError(f"{script!r} is a pipe, which only one rank could read. Save it, or use -c.")
        if not stat.S_ISREG(mode):
            return None
        with open(file, "rb") as stream:
            return None if file.endswith((".pyc", ".zip", ".pyz")) else stream.read()
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"there is no script {script!r} in {cwd}. {_cure_for_missing(script)}") from None
    except OSError as error:
        raise UsageError(f"cannot read the script {script!r}: {error.strerror}. Check the file.") from None


def _cure_for_missing(script: str) -> str:
    import shutil

    if os.path.basename(script).startswith("python"):
        return "Leave that word out: rankrun starts Python itself."
    if shutil.which(script):
        return "To run the command of that name, put --no-python before it."
    if script.isalpha():
        return "If you meant a subcommand, see rankrun --help. For a module, use -m."
    return "Check the path, or use -m for a module."


def _check_syntax(source: str | bytes, name: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks give them
            compile(source, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        import traceback

        shown = "".join(traceback.format_exception_only(error)).rstrip()
        if name == "<string>":
            raise UsageError(f"the code after -c is not valid Python. Correct it:\n\n{shown}") from None
        cure = "Correct it" if name.endswith(".py") else "If it is another kind of program, use --no-python"
        raise UsageError(f"{name} is not valid Python {PYTHON}. {cure}:\n\n{shown}") from None
    except (RecursionError, MemoryError):
        pass  # a rank has more room


def _check_module(name: str, finder: Finder) -> None:
    if (name.endswith(".py") and not finder.find(name)) or "/" in name:
        raise UsageError(f"-m takes a module's name, and {name!r} is a file's. Leave out -m.")
    found = all(name.split(".")) and finder.find(name)
    if not found and not _may_appear(name, finder):
        raise UsageError(
            f"there is no module {name!r} for {sys.executable}. "
            "Check the name, install it, or start in the folder that holds it."
        )
    is_package = found and found.submodule_search_locations is not None
    if is_package and not finder.find(f"{name}.__main__") and not _may_appear(f"{name}.__main__", finder):
        raise UsageError(f"{name!r} is a package with no __main__.py. Name a module inside it.")


def _may_appear(name: str, finder: Finder) -> bool:
    """Tells whether a parent package may extend its own path as it is imported."""
    parent = name.rpartition(".")[0]
    package = finder.find(parent) if parent else None
    if package is None:
        return bool(parent) and _may_appear(parent, finder)
    try:
        with open(package.origin or "", "rb") as stream:
            return b"__path__" in stream.read()
    except OSError:
        return False
