"""Answers, inside a job, what a file held when the job was submitted. It imports nothing of rankrun's.

The snapshot's version counts only if the file differs from it, and if no job has written the file since: a
job must read back its own state, and that which the job before it has left.
"""

import binascii
import marshal
import os
import stat

ARCHIVE, INDEX = "code.tar", "index"
CODE = (".py",)
CONFIGS = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".ini", ".cfg", ".conf")
_CHANGED, _WRITTEN = "changed", "written"

# Taken before they are patched.
_open, _stat, _os_open, _replace = open, os.stat, os.open, os.replace


class FrozenFiles:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        with _open(os.path.join(folder, INDEX), "rb") as file:
            index, self._made = marshal.loads(file.read()), os.fstat(file.fileno()).st_mtime
        # For each path its place and size in the archive, its time, and whether it outlasts its deletion.
        self._files: dict[str, tuple[int, int, float, bool]] = index["files"]
        self._root: str = index["root"]
        self._written_by_any: str = index["written"]
        self._names = set(map(os.path.basename, self._files))
        self.code_folders: set[str] = index["code_folders"]

    def key_of(self, path: object) -> str:
        """Gives the name by which the snapshot holds the file, if it does. This runs for each open."""
        name = _name_of(path)
        if name.rpartition("/")[2] not in self._names:
            return ""
        return key if (key := key_for(name)) in self._files else ""

    def is_link(self, path: str) -> bool:
        """Does without lstat, which is patched."""
        try:
            return bool(os.readlink(path))
        except OSError:
            return False

    def content(self, key: str) -> bytes:
        offset, size, _, _ = self._files[key]
        with _open(os.path.join(self.folder, ARCHIVE), "rb") as archive:
            archive.seek(offset)
            return archive.read(size)

    def replaces(self, key: str) -> bool:
        """Tells whether the snapshot's version is to be read. Times cannot: some count whole seconds."""
        _, size, _, outlasts = self._files[key]
        try:
            with _open(key, "rb") as file:
                differs = file.read(size + 1) != self.content(key)
        except OSError:
            differs = outlasts or os.access(key, os.F_OK, follow_symlinks=False)
        return differs and not self.was_written(key)

    def copy_of(self, key: str) -> str:
        """Gives a file with the snapshot's version. The first process to need it makes it."""
        copy = os.path.join(self.folder, _CHANGED, tag(key))
        if not os.access(copy, os.F_OK):
            self.keep(copy, self.content(key), self._files[key][2])
            if key.endswith(CONFIGS) and _is_first(copy + ".told"):
                note = f"rankrun: {key} has changed since submit. The job reads it as it was then.\n"
                os.write(2, os.fsencode(note))
        return copy

    def copy_edited_code(self) -> None:
        """Makes ahead the copies that ranks may need. To make one would end a warm start's look ahead."""
        for key, (_, size, time, _) in self._files.items():
            try:
                found = _stat(key)
                is_edited = (found.st_size, found.st_mtime) != (size, time)
            except OSError:
                is_edited = True
            if is_edited and key.endswith(CODE):
                self.copy_of(key)

    def keep(self, path: str, data: bytes, time: float | None = None) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = f"{path}.{os.urandom(6).hex()}"
        with _open(draft, "wb") as file:
            file.write(data)
        if time is not None:
            os.utime(draft, (time, time))
        _replace(draft, path)

    def note_write(self, path: object) -> None:
        """Records that this job is about to change a file, if this or another job's snapshot may hold it."""
        name = _name_of(path)
        own = self.key_of(name)
        if not own and not name.endswith(CODE + CONFIGS):
            return
        if own.endswith(CONFIGS):
            self._keep_unseen(own)
        for key in [own or key_for(name), *([os.path.realpath(name)] if self.is_link(name) else [])]:
            if own:
                os.makedirs(os.path.join(self.folder, _WRITTEN), exist_ok=True)
                _open(os.path.join(self.folder, _WRITTEN, tag(key)), "wb").close()
            # Frozen configuration has its marker from submit on. So a million files of data make none.
            is_code = key.endswith(CODE) and key.startswith(self._root) and os.access(key, os.F_OK)
            flags = os.O_WRONLY | os.O_TRUNC | (os.O_CREAT if own or is_code else 0)
            try:
                os.close(_os_open(os.path.join(self._written_by_any, tag(key)), flags, 0o600))
            except OSError:  # there is no marker, or this node has no home
                continue

    def _keep_unseen(self, key: str) -> None:
        """Saves the version on disk, if the job was given an older one and now writes over it."""
        if not os.access(os.path.join(self.folder, _CHANGED, tag(key)), os.F_OK) or self.was_written(key):
            return
        kept = f"{key}.before-{os.path.basename(self.folder).partition('-')[2]}"
        try:
            with _open(key, "rb") as file:
                data, mode = file.read(), stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            if not self.replaces(key):  # only now, since another rank may have been quicker
                return
            descriptor = _os_open(kept, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except (FileNotFoundError, FileExistsError):
            return
        with _open(descriptor, "wb") as copy:
            copy.write(data)
        os.write(
            2, os.fsencode(f"rankrun: the job changes {key}. The version that it did not see is {kept}\n")
        )

    def was_written(self, key: str) -> bool:
        if os.access(os.path.join(self.folder, _WRITTEN, tag(key)), os.F_OK):
            return True
        try:
            return _stat(os.path.join(self._written_by_any, tag(key))).st_mtime > self._made
        except OSError:
            return False


def key_for(path: str) -> str:
    """Spells a path in one way. A link to a file keeps its own name, since it may later lead elsewhere."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _name_of(path: object) -> str:
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""


def tag(key: str) -> str:
    """Names a file's copy and its markers."""
    return f"{binascii.crc32(os.fsencode(key)):08x}-{os.path.basename(key)[-50:]}"


def _is_first(marker: str) -> bool:
    try:
        os.close(_os_open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IRUSR))
    except FileExistsError:
        return False
    return True
