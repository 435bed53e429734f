"""What each message declares of itself, held against the code that sends it and the ends that take it."""

import ast
import importlib
import subprocess
import sys
import typing
from typing import NamedTuple

import pytest
from support.running import ROOT

from rankrun._driver.join.vetting import is_sound
from rankrun._model.frame import Frame
from rankrun._model.program import PreloadPlan, Program
from rankrun._observers.standard import standard_observers
from rankrun._wire import codec, joining
from rankrun._wire import messages as m
from rankrun._wire.codec import ASIDE, DOWN, UP

SOURCE = ROOT / "src/rankrun"
for _file in (*SOURCE.glob("_wire/[a-z]*.py"), *SOURCE.glob("_observers/**/messages.py")):
    importlib.import_module(".".join(_file.relative_to(SOURCE.parent).with_suffix("").parts))
ROUTES = {kind.__name__: route for kind, route in codec._ROUTES.items()}

DRIVER = ("_driver/**/*.py", "_observers/**/driver.py", "_observers/poll.py", "_observers/release.py")
DRIVER += tuple(f"_observers/diagnosis/{name}.py" for name in ("collector", "deadlocks", "inquest", "stalls"))
DRIVER += ("_observers/insight/timing/rounds.py",)
NODE = ("_agent/*.py", "_rank/**/*.py", "_observers/**/agent.py", "_observers/**/rank.py")
NODE += ("_observers/diagnosis/[mp]*.py", "_observers/diagnosis/record.py", "_observers/debugger/prompt.py")


def made_in(*patterns, but=()):
    """The names of the messages that these files make."""
    files = {file for pattern in patterns for file in SOURCE.glob(pattern)} - {SOURCE / name for name in but}
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    calls = [node.func for node in nodes if isinstance(node, ast.Call)]
    return {getattr(call, "attr", None) or getattr(call, "id", None) for call in calls} & ROUTES.keys()


def crossing(direction):
    return {name for name, route in ROUTES.items() if route.crosses and route.direction & direction}


ASIDES = {name for name, route in ROUTES.items() if route.direction == ASIDE}
# The agent asks its ranks these by itself.
WITHIN_A_NODE = {"Release", "GetStack", "Probe", "Stop", "HeldGpus"} | ASIDES


def test_a_joined_node_accepts_all_that_its_coordinator_sends():
    # These speak only to their own rankrun's agents.
    own = [f"_driver/{name}.py" for name in ("agent_node", "orders", "stdin", "leftovers", "join/relay")]
    own.append("_driver/shipper.py")
    own.append("_driver/join/vetting.py")  # and this to a coordinator
    made = made_in(*DRIVER, but=[*own, "_observers/debugger/driver.py"])
    # The driver makes these up for itself, in place of a node's.
    unsent = {"Hello", "Stack", "Probed", "Record", "Warned"} | ASIDES
    assert {"Signal", "GetStack", "Count", "Watch", "Assign", "Over"} <= made
    assert made - unsent - crossing(DOWN) == set()


def test_a_driver_accepts_all_that_a_node_sends():
    made = made_in(*NODE) - WITHIN_A_NODE
    assert {"Started", "Exited", "Failed", "Usage", "Stalled", "Polling", "Debugger"} <= made
    assert [name for name in made if not ROUTES[name].direction & UP] == []


def test_a_coordinator_accepts_all_that_a_joined_node_has_to_tell():
    # The survey is the transport's, and the rest is for the node's own rankrun.
    own = {"Addresses", "Reached", "Hello", "Credit", "Debugger", "Output", "FromRank"}
    own |= {"Installed", "Notice", "NotPreloaded", "FoundProject", "Cargo"}
    assert made_in(*NODE, "_driver/join/relay.py") - WITHIN_A_NODE - own - crossing(UP) == set()


@pytest.mark.parametrize(
    ("end", "senders", "others"),
    [
        ("_driver.job", NODE, {"Addresses", "Reached"}),  # which a remote transport imports
        ("_agent.main", DRIVER, set(vars(joining))),
    ],
    ids=["driver", "agent"],
)
def test_each_end_can_decode_what_the_other_sends(end, senders, others):
    """A type is known only once its module has been imported. Both ends import what the observers name."""
    modules = ", ".join(
        [f"rankrun.{end}", *(observer.messages for observer in standard_observers() if observer.messages)]
    )
    code = f"import {modules}; from rankrun._wire.codec import _TYPES; print(*_TYPES)"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    )
    assert made_in(*senders) - ASIDES - others - set(done.stdout.split()) == set()


@pytest.mark.parametrize("kind", [kind for kind, route in codec._ROUTES.items() if route.crosses])
def test_nothing_that_crosses_can_hold_a_program_or_unchecked_data(kind):
    for inner in codec._tuples_in(kind):
        assert inner not in (Program, PreloadPlan)
        assert not {typing.Any, dict[str, str]} & set(typing.get_type_hints(inner).values())


@pytest.mark.parametrize(
    ("message", "direction", "sound"),
    [
        (m.Started(1, 7), UP, True),
        (m.Started(1, 7), DOWN, False),
        (m.Started(2, 7), UP, False),
        (m.Started(1, "7"), UP, False),
        (m.Stack(1, "answered", [], m.Failed(2, "exception", 1, "", "")), UP, False),
        (m.GetStack(False, True), DOWN, True),
        (m.GetStack(False, True), UP, False),
        (m.Signal(10), UP, True),
        (m.Signal(10), DOWN, True),
        (m.ToRank("x"), DOWN, False),
        (m.FromRank(1, "x"), UP, False),
        (Frame("f.py", 1, "f", ""), UP, False),
        (joining.Over("", True), UP, False),
    ],
)
def test_what_may_cross(message, direction, sound):
    assert is_sound(codec.decode(codec.encode(message)), direction, {1}) is sound


def test_an_agent_can_decode_all_that_an_observer_declares():
    declared = {observer.parts().messages for observer in standard_observers()} - {""}
    files = SOURCE.glob("_observers/**/messages.py")
    assert declared == {".".join(file.relative_to(SOURCE.parent).with_suffix("").parts) for file in files}


@pytest.mark.parametrize("end", ["_driver.job", "_agent.main"])
def test_each_end_knows_the_core_messages_and_agrees_on_their_digest(end):
    code = f"import sys, rankrun.{end}; print(sys.modules['rankrun._wire.messages'].protocol())"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout.strip() == m.protocol()


def test_the_digest_changes_with_a_name_a_field_its_place_a_part_or_the_route(monkeypatch):
    def digest(name="Toy", fields=("a", "b"), inner=("x",), direction=UP, **route):
        monkeypatch.setattr(codec, "_TYPES", {})
        monkeypatch.setattr(codec, "_ROUTES", {})
        part = NamedTuple("Inner", [(field, int) for field in inner])
        kind = NamedTuple(name, [(field, list[part] | None) for field in fields])
        return codec.digest.__wrapped__(codec.message(direction, **route)(kind).__module__)

    changes = [{"name": "Other"}, {"fields": "abc"}, {"fields": "ba"}, {"inner": "xy"}, {"direction": DOWN}]
    digests = [digest(**change) for change in ({}, *changes, {"bulk": True}, {"crosses": True})]
    assert len(set(digests)) == len(digests) and digest() == digests[0]
