"""Packs this rankrun for a node that lacks it, and sends it. stub.py is the node's side."""

import functools
import os
import threading
from binascii import crc32
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

from rankrun._base import install
from rankrun._base.version import __version__
from rankrun._transport import stub
from rankrun._wire.loop import Loop

_packing = threading.Lock()


class Build(NamedTuple):
    """Tells a stub which rankrun to look for."""

    own: str  # the digests of an installation that will do
    whole: str  # the digest of an undamaged copy
    name: str  # of a copy's folder. It changes with any edit, even one that keeps a file's size


@functools.cache
def build() -> Build:
    files = _files()
    sizes = [(name, found.st_size) for name, _, found in files]
    # Installers may set the mtime, and none can set the ctime.
    times = [(found.st_mtime_ns, found.st_ctime_ns) for _, _, found in files]
    own = stub.times(install.HOME) + stub.contents(install.HOME)
    whole = stub.digest(install.HOME, sizes)
    return Build(own, whole, f"{__version__}-{whole}{crc32(ascii(times).encode()):08x}")


class Delivery:
    """Writes the bundle to a descriptor that does not block. Its owner learns of a failure by reading."""

    def __init__(self, loop: Loop, fd: int, sign: Callable[[bytes], bytes] = lambda data: b"") -> None:
        """`sign` gives what is to go before the bundle. It is called on another thread."""
        self._loop, self._fd = loop, fd
        self._unsent: list[memoryview] = []
        self._cancelled = False
        threading.Thread(target=self._prepare, args=[sign], name="rankrun-bundle", daemon=True).start()

    def cancel(self) -> None:
        """Must be called before the descriptor is closed or put to another use."""
        self._cancelled = True
        self._loop.on_writable(self._fd, None)

    def _prepare(self, sign: Callable[[bytes], bytes]) -> None:
        with _packing:
            data = _packed()
        signature = sign(data)
        head = (len(signature) + len(data)).to_bytes(4, "big") + signature
        self._unsent = [memoryview(head), memoryview(data)]
        self._loop.post(self._write)

    def _write(self) -> None:
        if self._cancelled:
            return
        try:
            while self._unsent:
                if rest := self._unsent[0][os.write(self._fd, self._unsent[0]) :]:
                    self._unsent[0] = rest
                else:
                    del self._unsent[0]
        except BlockingIOError:
            return self._loop.on_writable(self._fd, self._write)
        except OSError:
            pass
        self.cancel()


def _files() -> list[tuple[str, str, os.stat_result]]:
    """Lists each module's name in the bundle, its path and its state."""
    files = []
    for package in stub.PACKAGES:
        if os.path.isdir(f"{install.HOME}/{package}"):
            home = install.HOME
        elif (spec := find_spec(package)) and spec.origin:
            home = os.path.dirname(os.path.dirname(spec.origin))
        else:
            continue
        files += [(name, f"{home}/{name}", found) for name, found in stub.sources(home, package)]
    return files


@functools.cache
def _packed() -> bytes:
    import contextlib
    import io
    import zipfile

    buffer = io.BytesIO()
    # If an install is under way, the stub finds files missing and says so.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as bundle, contextlib.suppress(OSError):
        bundle.writestr(install.COPY_MARK, "")
        for name, path, _ in _files():
            with open(path, "rb") as file:
                bundle.writestr(name, file.read())
        for package in stub.PACKAGES:
            for name, text in _metadata(package, bundle.namelist()).items():
                bundle.writestr(name, text)
    return buffer.getvalue()


def _metadata(package: str, names: list[str]) -> dict[str, str]:
    """Makes a copy look installed: pytest finds the plugin so, and a template tells a library so."""
    from importlib import metadata

    beside = metadata.distributions(name=package, path=[install.HOME])
    if not (installed := next(iter([*beside, *metadata.distributions(name=package)]), None)):
        return {}
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {installed.version}\n",
        "RECORD": "".join(f"{name},,\n" for name in names if name.startswith(f"{package}/")),
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
    return {f"{package}-{installed.version}.dist-info/{name}": text for name, text in texts.items()}
