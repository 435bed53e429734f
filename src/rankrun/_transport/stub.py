"""The first code that runs on a node: it finds the driver's build of rankrun there, or fetches a copy.

Its text travels in the agent's command, without docstrings and comments, and with `@` for each line break.
So it must be short, and can import nothing of rankrun's. bundle.py is the driver's side.
"""

import os
import sys
from binascii import crc32
from importlib.util import find_spec

PACKAGES = ("rankrun", "cloudpickle")
WANTED = b"\n--- rankrun wanted ---\n"
PATIENCE = 60
EXPLAINED = 69
LARGEST = 1 << 26


def sources(home: str, package: str) -> list[tuple[str, os.stat_result]]:
    """Lists a package's modules, by their paths from `home`."""
    found, folders = [], [package]
    for folder in folders:
        for entry in os.scandir(f"{home}/{folder}"):
            if entry.name.endswith(".py"):
                found.append((f"{folder}/{entry.name}", entry.stat()))
            elif "." not in entry.name and entry.name != "__pycache__" and entry.is_dir():
                folders.append(f"{folder}/{entry.name}")
    return sorted(found)


def digest(home: str, sizes: list[tuple[str, int]]) -> str:
    """Sums up rankrun's version and the modules' names and sizes. To read them all would be slow on NFS."""
    with open(f"{home}/rankrun/_base/version.py", "rb") as file:
        return f"{crc32(file.read() + ascii(sizes).encode()):08x}"


def build(home: str) -> str:
    try:
        tops = [top for top in PACKAGES if os.path.isdir(f"{home}/{top}")]
        return digest(home, [(name, it.st_size) for top in tops for name, it in sources(home, top)])
    except OSError:
        return ""


def times(home: str) -> str:
    """Sums up when rankrun's modules were written. Installers may set the mtime, and none the ctime."""
    return f"{crc32(ascii([(name, it.st_ctime_ns) for name, it in sources(home, 'rankrun')]).encode()):08x}"


def contents(home: str) -> str:
    total = 0
    for name, _ in sources(home, "rankrun"):
        with open(f"{home}/{name}", "rb") as file:
            total = crc32(name.encode() + file.read(), total)
    return f"{total:08x}"


def is_same(home: str, own: str) -> bool:
    """Nodes that share the driver's files do not read them."""
    try:
        return times(home) == own[:8] or contents(home) == own[8:]
    except OSError:
        return False


def load(own: str, whole: str, name: str, drivers_home: str) -> None:
    """Imports rankrun. `own` is its times and contents, and `whole` and `name` are those of a copy."""
    ours, theirs = map(find_spec, PACKAGES)
    homes = [os.path.dirname(os.path.dirname(ours.origin or "")) if ours else "", drivers_home]
    home = next((it for it in homes if it and theirs and is_same(it, own)), "")
    sys.path.insert(0, home or copy(whole, name))
    __import__("rankrun")
    del sys.path[0]


def copy(whole: str, name: str) -> str:
    # The folders that state_folder("copies") tries.
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    spare = f"{os.environ.get('TMPDIR') or '/tmp'}/rankrun-{os.getuid()}"
    roots = [root for root in (f"{state}/rankrun", spare) if os.path.isabs(root)]
    for root in roots:
        if build(home := f"{root}/copies/{name}") == whole and private(root, root == spare):
            return home
    data = dial() if sys.argv[2] == "dial" else ask(int(sys.argv[3]), int(sys.argv[4]))
    errors = []
    for root in roots:
        try:
            os.makedirs(root, 0o700, exist_ok=True)
            os.makedirs(f"{root}/copies", 0o700, exist_ok=True)
            if not private(root, root == spare):
                raise OSError(0, "it is open to other users")
            return unpack(data, f"{root}/copies/{name}", whole)
        except OSError as error:
            errors.append(f"{root} ({error.strerror})")
    raise fail(
        f"rankrun cannot store its copy there, in {' or '.join(errors)}. "
        "Make room, set XDG_STATE_HOME there, or install rankrun there."
    )


def private(root: str, is_spare: bool) -> bool:
    # In /tmp, another user may have made the folder first.
    found = map(os.lstat, [f"{root}/copies", *[root] * is_spare])
    return all(it.st_uid == os.getuid() and not it.st_mode & 0o077 for it in found)


def unpack(data: bytes, home: str, whole: str) -> str:
    import io
    import shutil
    import tempfile
    import zipfile

    draft = tempfile.mkdtemp(dir=os.path.dirname(home))
    try:
        zipfile.ZipFile(io.BytesIO(data)).extractall(draft)
        if build(draft) != whole:
            raise fail("rankrun's own files have changed since the launcher started. Start it again.")
        if os.path.isdir(home) and build(home) != whole:
            shutil.rmtree(home, ignore_errors=True)
        os.rename(draft, home)
    except OSError:
        # Another node with this home may have been first.
        if build(home) != whole:
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return home


def ask(read_fd: int, write_fd: int) -> bytes:
    try:
        os.write(write_fd, WANTED)
        return receive(read_fd)
    except OSError:
        raise fail("the connection broke while rankrun was copied there. Check the network.") from None


def dial() -> bytes:
    import hmac
    import select
    import socket
    from contextlib import suppress

    if not (ticket := os.environ.get("RANKRUN_TICKET")):
        raise fail("the launcher did not pass on RANKRUN_TICKET. Let it export that variable.")
    text, port, *addresses = ticket.split(",")
    key, calls = bytes.fromhex(text), []
    for address in addresses:
        with suppress(OSError):
            call = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            call.setblocking(False)
            call.connect_ex((address, int(port)))
            calls.append(call)
    while calls and (ready := select.select([], calls, [], 15)[1]):
        calls.remove(ready[0])
        with ready[0] as call, suppress(OSError):
            call.send(WANTED + hmac.digest(key, WANTED, "sha256"))
            data = receive(call.fileno())
            if hmac.compare_digest(data[:32], hmac.digest(key, data[32:], "sha256")):
                return data[32:]
    raise fail(
        f"it could not connect back to rankrun at port {port} of {', '.join(addresses)}, or got no whole "
        "copy of rankrun from there. Start rankrun on a machine that the nodes can reach, "
        "or give its address with --local-addr."
    )


def receive(fd: int) -> bytes:
    """Reads a length and as many bytes, and no further."""
    import select

    data, size = bytearray(), 4
    while len(data) < size:
        more = size < LARGEST and select.select([fd], [], [], PATIENCE)[0] and os.read(fd, size - len(data))
        if not more:
            raise ConnectionError
        data += more
        size = 4 + int.from_bytes(data[:4], "big") * (len(data) >= 4)
    return bytes(data[4:])


def fail(words: str) -> SystemExit:
    print(words, file=sys.stderr)
    return SystemExit(EXPLAINED)
