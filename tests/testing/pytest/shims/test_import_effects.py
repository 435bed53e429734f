"""The patched functions are still the ones through which a module has these effects."""

import atexit
import os
import subprocess
import sys
import tempfile

from rankrun._testing.pytest.shims import import_effects


def test_the_file_that_registers_an_exit_handler_is_noted():
    noted, plain = [], atexit.register
    with import_effects.noting_exit_handlers(noted.append):
        atexit.unregister(atexit.register(lambda: None))
    assert noted == [__file__] and atexit.register is plain


def test_temporary_folders_go_elsewhere_for_a_while(tmp_path):
    parent = str(tmp_path / "new")
    with import_effects.temporary_folders_in(parent), tempfile.TemporaryDirectory() as folder:
        assert os.path.dirname(folder) == parent
        imported_meanwhile = tempfile.mkdtemp
    os.rmdir(later := imported_meanwhile())
    assert os.path.dirname(later) == tempfile.gettempdir()


def test_a_disarmed_folder_outlasts_its_process(tmp_path):
    code = f"""
import tempfile
from rankrun._testing.pytest.shims import import_effects
folder = tempfile.TemporaryDirectory(dir={str(tmp_path)!r})
import_effects.disarm_finalizers()
"""
    subprocess.run([sys.executable, "-c", code], timeout=60, check=True)
    assert len(os.listdir(tmp_path)) == 1
