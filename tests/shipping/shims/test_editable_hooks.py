"""The hooks that the installers really write."""

from importlib.util import find_spec

import pytest

FIND = """
    import sys
    from rankrun._shipping.editable import import_folders
    {install}
    print(import_folders("/project"))
"""
SETUPTOOLS = """from setuptools.command.editable_wheel import _finder_template
    code = _finder_template("lib", {"lib": "/project/src/lib", "other": "/elsewhere/other"}, {})
    open("__editable___lib_finder.py", "w").write(code)
    __import__("__editable___lib_finder").install()"""
HATCH = """from editables.redirector import RedirectingFinder
    RedirectingFinder.install()
    RedirectingFinder.map_module("lib", "/project/src/lib/__init__.py")"""


@pytest.mark.parametrize(
    ("tool", "install"), [("setuptools", SETUPTOOLS), ("editables", HATCH)], ids=["setuptools", "hatch"]
)
def test_the_folder_behind_a_hook(cli, tool, install):
    if not find_spec(tool):
        pytest.skip(f"needs {tool}")
    assert cli.python(cli.write(FIND.format(install=install))).ok().stdout == "['src']\n"
