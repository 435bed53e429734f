import gzip
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="session")
def surroundings(tmp_path_factory):
    """The variables that the programs need."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("native") / "saver.so"
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-o", library, PROGRAMS / "saver.cpp"], check=True, timeout=120
    )
    return {"SAVER": str(library), "PYTHONPATH": str(PROGRAMS)}


@pytest.fixture(scope="session")
def extension(tmp_path_factory, surroundings):
    """The variables with which `keeper` is an installed extension module."""
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("needs Python's headers")
    folder = tmp_path_factory.mktemp("extension") / "site-packages"
    folder.mkdir()
    sources = [PROGRAMS / "keeper.cpp", PROGRAMS / "saver.cpp"]
    build = ["c++", "-shared", "-fPIC", f"-I{headers}", "-o", folder / "keeper.so", *sources]
    subprocess.run(build, check=True, timeout=120)
    return surroundings | {"PYTHONPATH": str(folder)}


@pytest.fixture
def contents():
    """Gives the text in each file of a folder, or the error that opening it met."""

    def read(file):
        try:
            if file.suffix == ".zip":
                with zipfile.ZipFile(file) as archive:
                    return archive.read(next(name for name in archive.namelist() if name.endswith("/record")))
            if file.suffix == ".h5":
                import h5py

                with h5py.File(file) as table:
                    return bytes(table["record"][:].tolist())
            return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        except (OSError, EOFError, KeyError, zipfile.BadZipFile) as error:
            return repr(error).encode()

    return lambda folder: {file.name: read(file).decode() for file in folder.iterdir() if file.is_file()}
