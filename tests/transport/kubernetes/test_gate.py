"""A gate runs a command for the job's secret, and for no other."""

import json
import subprocess
import sys

CALL = "import sys; from rankrun._transport.kubernetes import gate; getattr(gate, sys.argv[1])(*sys.argv[2:])"


def test_only_the_secret_opens_a_gate(cli):
    python = {"command": [sys.executable, "-c", CALL]}
    gate = cli.start("open_gate", ".", stdin=subprocess.PIPE, **python).wait_for("\n")
    shared = {"secret": "ab" * 32, "gates": [None, ["127.0.0.1", int(gate.stdout)]], "patience": [0.1, 600]}
    gate.popen.stdin.write(json.dumps(shared).encode() + b"\n")
    gate.popen.stdin.flush()
    gate.wait_for("open")
    assert (cli.folder / "peers.json").stat().st_mode & 0o077 == 0

    text = "line\n" * 200_000
    result = cli.run("reach", ".", "1", "cat; echo said >&2", input=text, **python).ok()
    assert (len(result.stdout), result.stderr) == (len(text), "said\n")

    cli.write(json.dumps(shared | {"secret": "cd" * 32}), "other/peers.json")
    assert cli.run("reach", "other", "1", "touch entered", **python).returncode == 255
    assert not (cli.folder / "entered").exists()
