"""Writes a snapshot into a job's folder, and deletes old ones. A job's own files never lie in one."""

import contextlib
import io
import marshal
import os
import shutil
import tarfile
import time

from rankrun._cli.submit import commands
from rankrun._cli.submit.freezing import snapshot
from rankrun._cli.submit.freezing.choosing import Chosen
from rankrun._cli.submit.freezing.shims import python_files
from rankrun._records.ledger import names_in
from rankrun._records.run_id import RUN_ID, new_run_id
from rankrun._records.state import state_folder

_PREFIX, _OWNER = "frozen-", "job"
_KEPT = 10
_LONGEST_LIFE = 60 * 86400.0
_SITE = os.path.join(os.path.dirname(__file__), "site", "sitecustomize.py")
# A log folder may lie in the project, of which git and the next snapshot should not take this for a part.
_SIGNS = {".gitignore": "*\n", "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n"}


def pack(chosen: Chosen, log_folder: str) -> str:
    """Returns the new snapshot's folder, of which a log folder has one for each job. Raises OSError."""
    if os.pathsep in log_folder:  # PYTHONPATH could not name it
        log_folder = os.path.join(state_folder("submitted"), new_run_id())
    folder = os.path.join(log_folder, _PREFIX + new_run_id())
    os.makedirs(folder, 0o700)
    try:
        _write(chosen, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _write(chosen: Chosen, folder: str) -> None:
    """Puts all files in one archive, since clusters ration the number of files."""
    files, code_folders = {}, set()
    with tarfile.open(os.path.join(folder, snapshot.ARCHIVE), "w") as archive:
        for path, outlasts in chosen.files.items():
            try:
                with open(path, "rb") as file:
                    data, found = file.read(), os.fstat(file.fileno())
            except FileNotFoundError:
                continue
            member = tarfile.TarInfo(os.path.relpath(path, chosen.root).replace("../", "__/"))
            member.size, member.mtime, member.mode = len(data), int(found.st_mtime), found.st_mode & 0o777
            archive.addfile(member, io.BytesIO(data))
            padded = -(-len(data) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            files[path] = (archive.offset - padded, len(data), found.st_mtime, outlasts)
    written_by_any = state_folder("written")
    for path in files:
        if path.endswith(snapshot.CONFIGS):
            _watch(os.path.join(written_by_any, snapshot.tag(path)))
        elif path.endswith(snapshot.CODE):
            while (path := os.path.dirname(path)) not in code_folders:
                code_folders.add(path)
    for source in (_SITE, snapshot.__file__, python_files.__file__):
        shutil.copyfile(source, os.path.join(folder, os.path.basename(source)))
    index = {
        "files": files,
        "code_folders": code_folders,
        "root": os.path.join(chosen.root, ""),
        "written": written_by_any,
    }
    contents = {name: text.encode() for name, text in _SIGNS.items()}
    for name, data in (contents | {snapshot.INDEX: marshal.dumps(index, 4)}).items():
        with open(os.path.join(folder, name), "wb") as written:
            written.write(data)


def _watch(marker: str) -> None:
    """Makes the file whose time says when a job last wrote another. One that is there keeps that time."""
    with contextlib.suppress(OSError):
        os.close(os.open(marker, os.O_RDONLY | os.O_CREAT, 0o600))
        os.chmod(marker, 0o600)  # which renews the time that pruning goes by


def hand_over(folder: str, job_id: str) -> None:
    """Notes whose snapshot this is, and prunes those beside it whose jobs have left the queue."""
    host = os.uname().nodename  # another cluster may share the folder, and this Slurm does not know its jobs
    with open(os.path.join(folder, _OWNER), "w", encoding="utf-8") as file:
        file.write(f"{job_id} {host}")
    parent = os.path.dirname(folder)
    names = [name for name in names_in(parent) if name.startswith(_PREFIX)]
    old = [name for name in names if RUN_ID.fullmatch(name.removeprefix(_PREFIX))][:-_KEPT]
    if old and (queued := commands.queued()) is not None:
        for name in old:
            with contextlib.suppress(OSError), open(os.path.join(parent, name, _OWNER), "rb") as owner:
                its_id, _, its_host = os.fsdecode(owner.read()).partition(" ")
                if its_host == host and its_id not in queued:
                    shutil.rmtree(os.path.join(parent, name))
    for entry in list(os.scandir(state_folder("written"))):
        with contextlib.suppress(OSError):
            if entry.stat().st_ctime < time.time() - _LONGEST_LIFE:
                os.unlink(entry.path)
