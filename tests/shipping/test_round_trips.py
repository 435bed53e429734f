"""The driver's and the nodes' ends against each other, over sockets in one process."""

import contextlib
import fcntl
import os
import random
import shutil
import socket
import threading
import time
from pathlib import Path

import pytest
from support.projects import contents, make, other_versions

from rankrun._agent.shipments import Shipments
from rankrun._base.errors import UsageError
from rankrun._shipping import copy, own_folder, sending, slots, transfer, waiting
from rankrun._shipping.destination import Destination
from rankrun._shipping.entries import Entry
from rankrun._shipping.line import CargoLine
from rankrun._shipping.project import Project, Wishes
from rankrun._shipping.returning import WayBack
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop


class Job:
    """Its nodes have one state folder, and so each takes a slot of its own unless they `share` a home."""

    def __init__(self, root, count=1, *, share=False, fetch=True):
        self.root, self.notes, self.sent = root, [], 0
        self._loop, self._closing, self._share, self._fetch = Loop(), contextlib.ExitStack(), share, fetch
        self.nodes = [self._connect(f"n{number}") for number in range(count)]
        self._thread = threading.Thread(target=self._loop.run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.post(self._loop.stop)
        self._thread.join()
        self._closing.close()
        self._loop.close()

    def supply(self):
        """Gives the nodes' folders."""
        out = sending.WayOut(Project(str(self.root)), Wishes(str(self.root)), "job", self.notes.append)
        for node in self.nodes:  # one by one, so that each finds the same slot in every job
            out._open(node, self._request(node))
        out._open = lambda node, request: None
        out.supply(self.nodes, "", self._back() if self._fetch else None)
        assert [node.problem for node in self.nodes if node.problem] == []
        for node in self.nodes:
            slots.mark_unfetched(slots.slot_of(node.opened.folder))
        return [Path(node.opened.folder) for node in self.nodes]

    def fetch(self):
        self._back().bring(self.nodes)
        return [node.problem for node in self.nodes if node.problem]

    def _request(self, node):
        return sending.s.OpenCopy("key", "p", f"{id(self)}-{'' if self._share else node.host}")

    def _back(self):
        return WayBack(Project(str(self.root)), "job", self.notes.append, [])

    def _connect(self, host):
        ours, theirs = (Channel(self._loop, end.detach()) for end in socket.socketpair())
        line, shipments = CargoLine(self._loop, ours.send), Shipments(self._loop, theirs)

        def counted(hear):
            def count(message, payload):
                self.sent += len(payload) * ("Bytes" in getattr(message, "body", ""))
                hear(message, payload)

            return count

        ours.listen(counted(line.hear), line.cut)
        theirs.listen(counted(shipments.hear), lambda why: None)
        for close in (ours.close, theirs.close, shipments.close):
            self._closing.callback(close)
        return Destination(line, waiting.WaitingCopy(str(self.root), "", "", host, "ssh", host, {}, ["job"]))


@pytest.fixture
def root(tmp_path):
    return make(tmp_path / "p", {"train.py": "1", "a.txt": "given"})


def test_only_what_changed_travels_and_equal_files_once(root):
    make(root, {"big": "x" * 700_000, "same": "x" * 700_000, "old/m.py": "m"})
    with Job(root, 3, share=True) as job:
        [folder] = set(job.supply())
        assert contents(folder) == contents(root) and job.sent == 700_007
        make(folder, {"old/__pycache__/m.pyc": "", "__pycache__/train.cpython-311.pyc": ""})
        assert job.fetch() == [] and job.sent == 700_007
    shutil.rmtree(root / "old")
    make(root, {"train.py": "2"})
    (root / "big").chmod(0o750)
    with Job(root) as job:
        assert job.supply() == [folder] and contents(folder) == contents(root) and job.sent == 1
    assert not (folder / "old").exists() and not os.listdir(folder / "__pycache__")
    assert (folder / "big").stat().st_mode & 0o777 == 0o750
    assert Path(slots.slot_of(str(folder))).stat().st_mode & 0o077 == 0


def test_a_local_edit_is_kept_beside_the_ranks_version(root):
    with Job(root) as job:
        [folder] = job.supply()
        make(folder, {"a.txt": "ranks'", "b.txt": "ranks' b", "c/d": "d"})
        make(root, {"a.txt": "mine", "b.txt": "my b", "c": "a file"})
        (folder / "train.py").unlink()
        assert job.fetch() == []
    assert [(root / name).read_text() for name in ("train.py", "a.txt", "b.txt", "c")] == [
        "1",
        "mine",
        "my b",
        "a file",
    ]
    assert other_versions(root) == {"n0/a.txt": "ranks'", "n0/b.txt": "ranks' b", "n0/c/d": "d"}
    assert f"is in {root}/rankrun-versions/job" in job.notes[-1]


def test_a_file_that_was_not_shipped_stays_here_and_the_next_job_finds_the_ranks_version(root, tmp_path):
    make(root, {".gitignore": "/mine\n/out\n.env", "mine": "private", "../big/x": ""}, tracked=[])
    (root / "out").symlink_to(tmp_path / "big")
    written = {"mine": "ranks'", "out/deep/last": "step 1"}
    with Job(root) as job:
        make(job.supply()[0], {**written, ".env": "", "env/pyvenv.cfg": "", "../runs/x": ""})
        assert job.fetch() == [] and "runs lies outside the project, and stays on n0" in job.notes[-2]
    assert other_versions(root) == {f"n0/{path}": text for path, text in written.items()}
    make(root, {".env": "TOKEN=1"})
    with Job(root, 2) as job:
        old, new = map(contents, job.supply())
        assert new.items() >= written.items() and ".env" not in new and old == {**new, "env/pyvenv.cfg": ""}
        job.fetch()
    (root / "mine").unlink()
    with Job(root) as job:
        assert "mine" not in contents(job.supply()[0]) and not (root / "env").exists()


def test_what_only_the_node_s_own_folder_has_is_linked(root, tmp_path, monkeypatch):
    make(root, {"data/.keep": "", "images/.keep": ""})
    own = {
        "data/train": "d",
        "last.pt": "step 1",
        "read": "",
        "gone.py": "",
        "old/__init__.py": "",
        "spaced/m.py": "",
        "wandb/x": "",
    }
    theirs = make(
        tmp_path / "own", {**own, **dict.fromkeys((f"images/{it}" for it in [".keep", *"abcdefg"]), "")}
    )
    link = own_folder.with_its_data
    monkeypatch.setattr(own_folder, "_MOST_LINKS", 6)
    monkeypatch.setattr(own_folder, "with_its_data", lambda _, *more: link(str(theirs), *more))
    monkeypatch.setattr(own_folder, "difference", lambda *_: "a.txt")
    for step in ("step 22", "step 333"):
        with Job(root) as job:
            job.nodes[0].has_folder = True
            [folder] = job.supply()
            links = {path for path, text in contents(folder).items() if text.startswith("->")}
            assert links - {"last.pt"} == {"data/train", "images", "read", "wandb"}
            make(folder, {"last.pt": step, "data/new": step})
            assert job.fetch() == job.fetch() == []
        assert (root / "last.pt").read_text() == (root / "data/new").read_text() == step
        assert other_versions(root) == {} and not (root / "read").exists()


def test_fetches_into_one_project_take_turns(root):
    with Job(root) as job, open(Project(str(root)).lock_file, "ab") as lock:
        make(job.supply()[0], {"model": "m"})
        fcntl.flock(lock, fcntl.LOCK_EX)
        fetching = threading.Thread(target=job.fetch)
        fetching.start()
        fetching.join(0.3)
        assert not (root / "model").exists()
        fcntl.flock(lock, fcntl.LOCK_UN)
        fetching.join(60)
    assert (root / "model").read_text() == "m"


def test_nodes_that_disagree_lose_no_version(root):
    with Job(root, 3) as job:
        for folder, text in zip(job.supply(), ("zero", "one", "zero"), strict=True):
            make(folder, {"a.txt": text, "agreed": "same"})
        assert job.fetch() == []
    assert ((root / "a.txt").read_text(), (root / "agreed").read_text()) == ("zero", "same")
    assert other_versions(root) == {"n1/a.txt": "one", "here/a.txt": "given"}
    assert "different versions of a.txt" in job.notes[-1]


def test_a_copy_that_was_changed_between_jobs_runs_the_driver_s_code_and_spoils_nothing(root):
    with Job(root) as job:
        [folder] = job.supply()
        job.fetch()
    make(folder, {"train.py": "9"})
    with Job(root) as job:
        job.supply()
        assert (folder / "train.py").read_text() == "1" and job.fetch() == []
    assert (root / "train.py").read_text() == "1" and other_versions(root) == {"n0/train.py": "9"}


def test_unfetched_outputs_serve_the_next_job_and_are_never_pruned(root):
    with Job(root, fetch=False) as job:
        make(job.supply()[0], {"a.txt": "step 2", "new": "x"})
    with Job(root, fetch=False) as job:
        assert contents(job.supply()[0]) == {"train.py": "1", "a.txt": "step 2", "new": "x"}
    with Job(root, 2) as job:
        assert [contents(folder) for folder in job.supply()] == [contents(root)] * 2
    assert contents(root) == {"train.py": "1", "a.txt": "step 2", "new": "x"}


@pytest.mark.parametrize("path", ["../out", "/tmp/out", ".git/hooks/pre-commit", "a/.GIT/config", "a//b"])
def test_a_node_cannot_name_a_path_outside(root, monkeypatch, path):
    with Job(root) as job:
        job.supply()
        monkeypatch.setattr(copy.WorkingCopy, "changes", lambda self: [(Entry(path, "->x", 0, 0, 0), "")])
        [problem] = job.fetch()
    assert "may not write" in problem and os.listdir(root.parent) == ["p"] and len(contents(root)) == 2


def test_nothing_is_written_through_a_link_that_leads_out(root, tmp_path):
    make(root, {}, tracked=[])
    (tmp_path / "elsewhere").mkdir()
    for name, target in {"out": tmp_path / "elsewhere", "hooks": ".git/hooks"}.items():
        (root / name).symlink_to(target)
    with Job(root) as job:
        [folder] = job.supply()
        for name in ("out", "hooks"):
            (folder / name).unlink()
            make(folder, {f"{name}/x": name, ".git/x": ""})
        assert job.fetch() == []
    assert not os.listdir(tmp_path / "elsewhere") and not list((root / ".git").glob("**/x"))
    assert other_versions(root) == {"n0/out/x": "out", "n0/hooks/x": "hooks"}


def test_a_file_that_changes_as_it_is_sent(root, monkeypatch):
    edits = iter(["other", "third"])

    def send(*arguments):
        with open(root / "log", "a") as log:
            log.write("a growing log is no obstacle\n")
        make(root, {"a.txt": text} if (text := next(edits, None)) else {})
        transfer.send_files(*arguments)

    monkeypatch.setattr(sending, "send_files", send)
    with Job(root) as job:
        assert (job.supply()[0] / "a.txt").read_text() == "third"
    make(root, {"a.txt": "again"})
    edits = map(str, range(99))
    with Job(root, fetch=False) as job, pytest.raises(UsageError, match=r"a\.txt kept changing"):
        job.supply()


def test_an_old_copy_is_pruned_only_if_all_has_come_back(root):
    with Job(root, 3) as job:
        folders = job.supply()
        job.fetch()
    slots.mark_unfetched(slots.slot_of(str(folders[0])))
    make(folders[1], {"late": "written after the job"})
    for folder in folders:
        os.utime(folder / "../../users", (time.time() - (slots.KEPT_DAYS + 1) * 86400,) * 2)
    with Job(root) as job:
        job._request = lambda node: sending.s.OpenCopy("another", "p", "token")
        job.supply()
    assert [folder.exists() for folder in folders] == [True, True, False]


@pytest.mark.parametrize("seed", range(25))
def test_no_version_is_lost_and_all_nodes_get_the_same(root, seed):
    """Both ends write, link and delete at random, over a few names that are now files and now folders."""
    chance, written = random.Random(seed), iter(range(10**6))
    names = ["a", "a/b", "a/b/c", "d.py", "d.py/e", "f 'g'\n"]

    def scribble(folder):
        before = contents(folder)
        for name in chance.sample(names, chance.randrange(3)):
            for path in [*reversed(Path(name).parents[:-1]), Path(name)]:
                place = folder / path
                if place.is_symlink() or place.is_file():
                    place.unlink()
            shutil.rmtree(place, ignore_errors=True)
            place.parent.mkdir(parents=True, exist_ok=True)
            chance.choice([place.write_text, place.write_text, place.symlink_to, str])(f"v{next(written):04}")
        return {text for path, text in contents(folder).items() if before.get(path) != text}

    for _ in range(4):
        scribble(root)
        with Job(root, 2) as job:
            folders = job.supply()
            project = {path: text for path, text in contents(root).items() if "rankrun-versions" not in path}
            assert contents(folders[0]).items() >= project.items() and contents(folders[0]) == contents(
                folders[1]
            )
            fresh = {text for folder in [*folders, root] for text in scribble(folder)}
            before = contents(root)
            assert job.fetch() == []
        after = contents(root)
        assert fresh <= set(after.values()) and before.keys() <= after.keys()
        assert not waiting.waiting_copies() and not list(root.glob(".rankrun-*"))
