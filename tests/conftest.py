"""Gives every test a user's ordinary environment, and fails any that leaves something behind."""

import os
import secrets
import signal
import socket
import tempfile
from collections import Counter

import pytest
from cluster.fixtures import cluster, lab, login
from support import leaks
from support.plain_torch import PlainTorch, torch_version
from support.running import Runner

__all__ = ["cluster", "lab", "login"]


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    state = tempfile.TemporaryDirectory(prefix="state-", ignore_cleanup_errors=True)
    config.add_cleanup(patch.undo)
    config.add_cleanup(state.cleanup)
    patch.setenv("XDG_STATE_HOME", state.name)
    patch.setenv(leaks.MARK, f"{os.getpid()}-{secrets.token_hex(4)}")
    patch.delenv("PYTHONUNBUFFERED", raising=False)  # it would hide output that is lost in a buffer
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # every helper would compile rankrun anew
    if not os.environ.get("REAL_GPU"):
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # a card would change which backend the ranks choose
    # Under nohup or in a shell's background these are ignored, and every command would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def pytest_itemcollected(item):
    if "cluster" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.root)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Has xdist hand out the longest files first, so that no worker ends long after the rest."""
    if hasattr(config, "workerinput"):
        weights = Counter()
        for item in items:
            weights[item.path] += 1 + 20 * any(map(item.get_closest_marker, ("slow", "root", "torch")))
        items.sort(key=lambda item: -weights[item.path])


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("torch_from")) and torch_version() < mark.args[0]:
        pytest.skip(mark.args[1])
    if item.get_closest_marker("proof"):
        import torch.distributed

        if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
            pytest.skip("this torch has no flight recorder for gloo")


@pytest.fixture(scope="session", autouse=True)
def own_root_for_inner_pytests(tmp_path_factory):
    """As it ends, a pytest deletes what earlier ones have left in its root. A whole suite's takes minutes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path_factory.mktemp("inner")))
        yield


def another_state_folder():
    """What a warm start learns from one run changes the next, so no test may find what another has left."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", tempfile.mkdtemp(prefix="", dir=os.environ["XDG_STATE_HOME"]))
        yield


state_of_module = pytest.fixture(another_state_folder, scope="module", autouse=True, name="state_of_module")
state_of_test = pytest.fixture(another_state_folder, autouse=True, name="state_of_test")


@pytest.fixture(autouse=True)
def no_leaks(request, tmp_path_factory):
    """Fixtures with a wider scope are set up before this one, so what they start does not count."""
    watch = leaks.Watch(tmp_path_factory.getbasetemp())
    yield watch
    if any(request.node.get_closest_marker(name) for name in ("keeps_processes", "ranks")):
        return
    if left := watch.end_leaked_processes() + watch.leaked_descriptors():
        pytest.fail("The test left behind:\n" + "\n".join(left), pytrace=False)


@pytest.fixture
def cli(tmp_path):
    with Runner(tmp_path) as runner:
        yield runner


@pytest.fixture(scope="session")
def plain_torch(tmp_path_factory):
    with PlainTorch(lambda: tmp_path_factory.mktemp("torch")) as server:
        yield server


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A state folder of this test's own, with no other test's jobs in it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/rankrun"


@pytest.fixture
def port():
    """Bound and not listening, so that nobody else is given it and a store can still take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        yield holder.getsockname()[1]
