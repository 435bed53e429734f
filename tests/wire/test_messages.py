"""Every message that one of rankrun's processes makes is accepted by the one that it goes to."""

import ast
import importlib
import subprocess
import sys

import pytest
from support.running import ROOT

from rankrun._driver.join import follower, vetting
from rankrun._wire import codec, joining

SOURCE = ROOT / "src/rankrun"
PARTS = {"Circle", "Environment", "Frame", "KeepLeftovers", "Left", "Program", "Wait", "Warmth"}
for _file in (SOURCE / "_wire").glob("[a-z]*.py"):
    importlib.import_module(f"rankrun._wire.{_file.stem}")


def made_in(*patterns, but=()):
    """The names of the messages that these files make, without those that are only parts of others."""
    files = {file for pattern in patterns for file in SOURCE.glob(pattern)} - {SOURCE / name for name in but}
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in files]
    calls = [node.func for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    called = {getattr(call, "attr", None) or getattr(call, "id", None) for call in calls}
    return called.intersection(codec._TYPES) - PARTS


def names(kinds):
    return {kind.__name__ for kind in kinds}


DRIVER = ("_driver/**/*.py", "_hangs/*.py", "_live/*.py")
NODE = ("_agent/*.py", "_rank/*.py")
WITHIN_A_NODE = {"Become", "Fork", "Preload", "Pulse", "Release", "Review", "Streams", "Look", "Probe"}


def test_a_joined_node_accepts_all_that_its_coordinator_sends():
    # These speak only to their own rankrun's agents, or to `rankrun ps`.
    own = ["_driver/stage.py", "_driver/stdin.py", "_driver/join/follower.py", "_live/debugging.py"]
    own += ["_driver/leftovers.py"]
    # The link deals with the first two itself. The others are answers that the driver makes up for itself.
    unsent = {"Beat", "Hello", "Seen", "Failed", "Tell"}
    assert made_in(*DRIVER, but=own) - unsent - names(follower._FROM_COORDINATOR) == set()


def test_a_coordinator_accepts_all_that_a_joined_node_has_to_tell():
    # The survey is the transport's, and the rest is for the node's own rankrun.
    own = {"Addresses", "Reached", "Beat", "Hello", "Credit", "Debugger", "Output", "Said", "Notice"}
    assert made_in(*NODE) - WITHIN_A_NODE - own - {"Stop"} - names(vetting.FROM_FOLLOWER) == set()
    to_agent = {"Stop", "Halt"}
    made = made_in("_driver/join/follower.py") - to_agent - {"Candidate", "Hello"}
    assert made - names(vetting.FROM_FOLLOWER) == set()


@pytest.mark.parametrize(
    ("receiver", "senders", "others"),
    [
        ("_driver.job", NODE, {*WITHIN_A_NODE, "Addresses", "Reached"}),
        ("_agent.main", DRIVER, set(vars(joining))),
    ],
    ids=["driver", "agent"],
)
def test_each_end_can_decode_what_the_other_sends(receiver, senders, others):
    """A message's type is known only once its module has been imported."""
    code = f"import rankrun.{receiver}; from rankrun._wire.codec import _TYPES; print(*_TYPES)"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    )
    assert made_in(*senders) - others - set(done.stdout.split()) == set()
