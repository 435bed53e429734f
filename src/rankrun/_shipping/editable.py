"""Finds the folders of a project from which this interpreter imports it, as after `pip install -e`."""

import os
import site
import sys
from collections.abc import Iterable

from rankrun._shipping.root import is_within
from rankrun._shipping.shims.editable_hooks import hooked_packages


def import_folders(root: str, more: Iterable[str] = ()) -> list[str]:
    """Gives them as paths from the root, in the order in which they are searched."""
    # Python adds the folders that .pth files name after its own.
    places = [*site.getsitepackages(), site.getusersitepackages()]
    first = next((index for index, entry in enumerate(sys.path) if entry in places), len(sys.path))
    libraries = [os.path.realpath(place) for place in places]
    folders = [os.path.realpath(folder) for folder in [*more, *sys.path[first:], *_behind_hooks()] if folder]
    inside = [it for it in folders if is_within(it, root) and not any(is_within(it, at) for at in libraries)]
    return list(dict.fromkeys(os.path.relpath(folder, root) for folder in inside))


def _behind_hooks() -> list[str]:
    """Gives the folders around the packages that setuptools' and hatch's import hooks lead to."""
    folders = []
    for name, place in hooked_packages().items():
        place = place.removesuffix(".py").removesuffix("/__init__")
        if place.endswith(ending := "/" + name.replace(".", "/")):
            folders.append(place.removesuffix(ending))
    return folders
