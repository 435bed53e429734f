"""pdb goes through the overridden methods at every stop, so the terminal is taken and given back."""

import json

import pytest

# It stands in for the driver, and for a user who types the script's arguments.
LINK = """
import atexit, json, sys
from rankrun._observers.debugger.messages import Debugger

rank, in_rank, handlers = 0, True, {}
typed, turns, written = sys.argv[1:], [], []
atexit.register(lambda: print(json.dumps([turns, "".join(written)])))

def send(message):
    if message.event == "write":
        written.append(message.text)
    elif message.event == "read":
        handlers[Debugger](Debugger(0, "line", typed.pop(0)), b"")
    else:
        turns.append(message.event)
        if message.event in ("enter", "quit"):
            handlers[Debugger](Debugger(0, "granted", ""), b"")
"""
STOPS = """
import link, sys
from rankrun._observers.debugger.shims import rank_pdb

answer = 42
rank_pdb.set_trace(link, sys._getframe())
answer += 0
answer += 0
"""
FAILS = """
import link
from rankrun._observers.debugger.shims import rank_pdb

def fail(answer):
    raise KeyError

try:
    fail(42)
except KeyError as error:
    rank_pdb.post_mortem(link, error.__traceback__)
"""


@pytest.mark.parametrize(
    ("script", "typed", "turns", "status"),
    [
        (STOPS, ["next\n", "answer + 1\n", "continue\n"], ["enter", "step", "enter", "leave"], 0),
        (STOPS, ["interact\n", "print(answer + 1)\n", "", "continue\n"], ["enter", "leave"], 0),
        (STOPS, ["answer + 1\n", "quit\n"], ["enter", "quit"], 1),
        (FAILS, ["answer + 1\n", "continue\n"], ["enter", "leave"], 0),
    ],
    ids=["step", "interact", "quit", "post-mortem"],
)
def test_a_session(cli, script, typed, turns, status):
    cli.write(LINK, "link.py")
    result = cli.python(cli.write(script), *typed)
    assert (result.returncode, result.stderr) == (status, "")
    seen, written = json.loads(result.stdout)
    assert seen == turns and "43\n" in written and "(Pdb rank 0) " in written
