"""Tells whether a template that an earlier command left is still what a new one would be.

With --keep-warm a template outlasts its command, and meanwhile the user may install a package or change a
variable. So it records what its imports depended on, and compares that before each later command.
"""

import os
import sys
from collections.abc import Collection, Mapping

from rankrun._base import proc
from rankrun._model.program import package_of

# Native code reads these as it loads, or Python code searches for them. No watch on os.environ sees that.
_READ_NATIVELY = tuple(
    """
    LD_ PYTHON PATH LC_ LANG TZ TMP MALLOC GLIBC OMP GOMP KMP MKL OPENBLAS GOTO BLIS DNNL ONEDNN ATEN C10
    CAFFE2 TORCH PYTORCH CUDA CUBLAS CUDNN NVIDIA NCCL GLOO HIP ROC HSA NPY NUMPY GLOG KINETO FBGEMM TP_ UCX
    SSL OPENSSL RAYON RUST TOKENIZERS TQDM HF_ TRANSFORMERS ACCELERATE TRITON COVERAGE
    """.split()  # noqa: SIM905
)
# The list above is for these. With any other library, every variable counts but the shell's own.
_UNDERSTOOD = {"torch", "numpy", "transformers", "accelerate", "cloudpickle", "coverage", "rankrun"}
_OF_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")
_METADATA = (".dist-info", ".egg-info", ".egg-link", ".pth")


def is_understood(step: str) -> bool:
    """Whether the variables that this import may read unseen are known."""
    package = package_of(step)
    return package in _UNDERSTOOD or package in sys.stdlib_module_names


class ImportRecord:
    """What the imports depended on. While it is in sys.meta_path, it notes each name that is looked for."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = dict(env)  # as the agent gave it, before any import added to it
        self._cwd = os.getcwd()
        self._sought: set[str] = set()
        self._understood = True
        self._files: dict[str, object] = {}
        self._providers: dict[str, str] = {}

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        self._sought.add(name.partition(".")[0])

    def take(self, steps: Collection[str]) -> None:
        """Records the files and packages as they are now that these steps have been imported."""
        self._understood &= all(map(is_understood, steps))
        files = {
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if hasattr(module, "__dict__")
        }
        files |= {*proc.libraries("self"), sys.executable, os.path.join(sys.prefix, "pyvenv.cfg")}
        self._files = {file: _identity(file) for file in files if isinstance(file, str)} | self._files
        self._providers = self._find_providers()

    def adopt(self, env: Mapping[str, str], read: Collection[str]) -> str:
        """Takes on the new variables, or says what has changed. The folder and sys.path are the new ones."""
        changed = [name for name in {*env, *self._env} if env.get(name) != self._env.get(name)]
        for name in changed:
            may_be_read = name.startswith(_READ_NATIVELY) or not (self._understood or name in _OF_THE_SHELL)
            if name in read or may_be_read:
                return f"saw another {name}"
        searched = (env[name].split(":") for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if env.get(name))
        if os.getcwd() != self._cwd and not all(
            os.path.isabs(entry) for entries in searched for entry in entries
        ):
            return "searched another working folder"
        if self._find_providers() != self._providers:
            return "saw other packages"
        if any(_identity(file) != identity for file, identity in self._files.items()):
            return "loaded a file that has changed"
        for name in changed:
            if name in env:
                os.environ[name] = env[name]
            else:
                os.environ.pop(name, None)
        self._env = dict(env)
        return ""

    def _find_providers(self) -> dict[str, str]:
        """Finds the first folder on the path that offers each name that was sought, and each package."""
        providers: dict[str, str] = {}
        for folder in map(os.path.abspath, sys.path):
            try:
                names = os.listdir(folder)
            except OSError:
                continue
            for name in names:
                stem, _, suffix = name.partition(".")
                if name.endswith(_METADATA):
                    providers.setdefault(name, f"{folder} {_identity(os.path.join(folder, name))}")
                elif stem in self._sought and (not suffix or name.endswith((".py", ".pyc", ".so"))):
                    providers.setdefault(name, folder)
        return providers


def _identity(file: str) -> object:
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
