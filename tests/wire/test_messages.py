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
for _file in (*SOURCE.glob("_wire/[a-z]*.py"), *SOURCE.glob("_observers/*/messages.py")):
    importlib.import_module(".".join(_file.relative_to(SOURCE.parent).with_suffix("").parts))
ROUTES = {kind.__name__: route for kind, route in codec._ROUTES.items()}

DRIVER = ("_driver/**/*.py", "_observers/*/driver.py", "_observers/diagnosis/[ds]*.py", "_observers/poll.py")
NODE = ("_agent/*.py", "_rank/**/*.py", "_observers/*/agent.py", "_observers/*/rank.py")
NODE += ("_observers/diagnosis/[mp]*.py", "_observers/debugger/prompt.py")


def sent_in(*patterns, but=()):
    """The names of the messages that are made in these files as the argument of a send or a report."""
    files = {file for pattern in patterns for file in SOURCE.glob(pattern)} - {SOURCE / name for name in but}
    calls = [
        node
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call)
    ]

    def name(call):
        return getattr(call.func, "attr", None) or getattr(call.func, "id", None)

    sends = [call for call in calls if name(call) in ("send", "_send", "report", "append", "Poll", "look")]
    return {name(made) for call in sends for made in call.args if isinstance(made, ast.Call)} & ROUTES.keys()


def test_a_joined_node_accepts_all_that_its_coordinator_sends_to_every_node():
    # These speak only to their own rankrun's agents.
    own = [
        "_driver/agent_node.py",
        "_driver/stdin.py",
        "_driver/leftovers.py",
        "_observers/debugger/driver.py",
    ]
    sent = sent_in(*DRIVER, but=[*own, "_driver/join/relay.py"]) - {"Answer", "Warned"}
    assert {"Signal", "GetStack", "Count", "Watch", "Assign"} <= sent
    assert [name for name in sent if not (ROUTES[name].crosses and ROUTES[name].direction & DOWN)] == []


def test_a_driver_accepts_all_that_a_node_sends():
    sent = sent_in(*NODE)
    assert {"Started", "Stalled", "Polling", "Debugger"} <= sent
    assert [name for name in sent if ROUTES[name].direction == DOWN] == []


def test_a_coordinator_accepts_all_that_a_joined_node_has_to_tell():
    # The survey is the transport's, and the rest is for the node's own rankrun.
    own = {"Addresses", "Reached", "Hello", "Credit", "Debugger", "Output", "FromRank", "Notice"}
    sent = sent_in(*NODE, "_driver/join/relay.py") - own
    assert [name for name in sent if ROUTES[name].direction != ASIDE and not ROUTES[name].crosses] == []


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
    declared = {observer.parts().messages for observer in standard_observers()}
    files = SOURCE.glob("_observers/*/messages.py")
    assert declared == {f"rankrun._observers.{file.parent.name}.messages" for file in files}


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
        return codec.digest(codec.message(direction, **route)(kind).__module__)

    changes = [{"name": "Other"}, {"fields": "abc"}, {"fields": "ba"}, {"inner": "xy"}, {"direction": DOWN}]
    digests = [digest(**change) for change in ({}, *changes, {"bulk": True}, {"crosses": True})]
    assert len(set(digests)) == len(digests) and digest() == digests[0]
