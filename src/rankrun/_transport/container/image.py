"""Says what a container is made of, in terms that every runtime shares."""

import os
import re
import shlex
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._environ import job_variables
from rankrun._model.options import Options
from rankrun._shipping.root import project_root

RUNTIME_VARIABLE = "RANKRUN_CONTAINER"
RUNTIMES = ("apptainer", "singularity", "pyxis", "docker", "podman")
# Home is mounted, and the packages in ~/.local were built for another Python.
VARIABLES = {"PYTHONNOUSERSITE": "1"}

_SQUASHFS = (".sqsh", ".squashfs")


class Image(NamedTuple):
    """Has one of the three."""

    path: str = ""  # a file or a folder
    reference: str = ""  # as Docker knows it
    uri: str = ""  # with a scheme that is one runtime's own, such as oras://

    @property
    def is_squashfs(self) -> bool:
        return self.path.endswith(_SQUASHFS)


def image_of(options: Options) -> Image:
    """Raises UsageError."""
    name = options.image or ""
    if name.startswith("-"):  # a runtime would take it for a flag
        raise UsageError(f"--image {name} is no image. Give a file, or a name such as python:3.12.")
    if "://" in name and not name.startswith("docker://"):
        return Image(uri=name)
    if name.startswith(("/", ".")) or name.endswith((".sif", *_SQUASHFS)) or _is_root_folder(name):
        return Image(path=os.path.abspath(name))
    return Image(reference=name.removeprefix("docker://").replace("#", "/"))  # pyxis's users write a #


def _is_root_folder(name: str) -> bool:
    """A project may well have a folder with the name of its image."""
    return os.path.isdir(os.path.join(name, ".singularity.d"))


def chosen_runtime() -> tuple[str, list[str]]:
    """Returns the runtime that the user has named, and its program and further flags. Raises UsageError."""
    text = os.environ.get(RUNTIME_VARIABLE, "")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(
            f"{RUNTIME_VARIABLE} cannot be split into words ({error}). Check its quotes."
        ) from None
    if not words:
        return "", []
    if (runtime := os.path.basename(words[0])) not in RUNTIMES:
        raise UsageError(
            f"{RUNTIME_VARIABLE} must begin with one of {', '.join(RUNTIMES)}, or with its path, "
            f"and not with {words[0]}. Flags for that runtime may follow."
        )
    return runtime, words


def job_paths(options: Options) -> list[str]:
    """Lists the paths of this machine that the container needs, wherever a node has them too."""
    cwd = os.getcwd()
    paths = [project_root(cwd), options.envfile, (options.env or {}).get(job_variables.FROZEN)]
    return [os.path.join(cwd, path) for path in paths if path and path != "/"]


def kept_outside() -> list[str]:
    """Names the variables that lead to the programs and libraries outside, which a launcher may pass on."""
    known = {*os.environ, "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONHOME"}
    spelled = (name for name in known if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII))
    return sorted(filter(job_variables.is_of_installation, spelled))
