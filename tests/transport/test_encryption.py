"""Nothing of a job can be read from the network, and a Python that cannot encrypt starts none."""

import json
import sys

import pytest
from cluster.ways import WAYS
from support.running import RANKRUN

# Runs its arguments, and prints which made-up tokens passed this host's own interfaces meanwhile.
CAPTURE = """
import json, re, socket, subprocess, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
tap.settimeout(0.1)
command, seen = subprocess.Popen(sys.argv[1:], stdout=sys.stderr), set()
with socket.socket(type=socket.SOCK_DGRAM) as plain:
    plain.sendto(b"made-up-control.", ("node1", 9))
while True:
    try:
        seen.update(re.findall(rb"made-up-([a-z]+)[.]", tap.recv(1 << 17)))
    except TimeoutError:
        if command.poll() is not None:
            break
print(json.dumps(sorted(map(bytes.decode, seen))))
sys.exit(command.returncode)
"""
CALLER = """
import json, os, subprocess, sys, rankrun
words, keywords = json.loads(sys.argv[1])
token = "made-up-{}.".format
held = token("pickle")

def function(argument):
    print(token("output"))
    return held, argument, os.environ["GIVEN"], os.environ["EXPORTED"], token("result")

with rankrun.Launcher(**keywords, backend=None, env={"GIVEN": token("variable")}) as launcher:
    results = launcher.run(function, token("argument"))
assert results == [tuple(map(token, ["pickle", "argument", "variable", "shell", "result"]))] * 3, results
subprocess.run([*words, "--no-python", "echo", token("word")], check=True)
"""
_MPI = {"hosts": "node1:2,node2", "via": "mpi"}
KEYWORDS = {
    "slurm": {},
    "openmpi": _MPI | {"cmd": "mpirun.openmpi"},
    "mpich": _MPI | {"cmd": "mpirun.mpich"},
    "queue": {"via": "queue", "cmd": WAYS["queue"].words[3], "nnodes": 2, "n": 3},
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_no_packet_holds_a_variable_an_argument_a_function_or_output(cli, lab, name):
    way = WAYS[name]
    caller = [sys.executable, cli.write(CALLER), json.dumps([[*RANKRUN, *way.words], KEYWORDS[name]])]
    login = lab.command("login", [], {"EXPORTED": "made-up-shell."})
    result = cli.python(cli.write(CAPTURE, "capture.py"), *way.around, *caller, prefix=login).ok()
    assert (result.stderr.count("made-up-output."), result.stderr.count("made-up-word.")) == (3, 3)
    # srun and Hydra send their own environment to the nodes, whatever they start.
    launchers_own = {"shell"} if name in ("slurm", "mpich") else set()
    assert set(json.loads(result.stdout)) - launchers_own == {"control"}


# Stand-ins for such builds of Python.
LACKS = {
    "has no ssl module": "import sys; sys.modules['_ssl'] = None",
    "has an OpenSSL without TLS 1.2 and its suite": """
        import ssl
        choose = ssl.SSLContext.set_ciphers
        ssl.SSLContext.set_ciphers = lambda context, names: choose(context, "!aNULL:" + names)
        """,
}
QUEUE_HERE = ("--via", "queue", "--cmd", """sh -c 'exec "$@"'""", "--local-addr", "127.0.0.1", "-n", "1")


@pytest.mark.parametrize("lack", LACKS)
@pytest.mark.parametrize("where", ["driver", "node"])
def test_a_python_that_cannot_encrypt_says_so(cli, lack, where):
    cli.write(LACKS[lack], "lib/sitecustomize.py")
    variable = f"PYTHONPATH={cli.folder}/lib"
    on_node = ("--cmd", f"""env {variable} sh -c 'exec "$@"'""")
    options = {"prefix": ["env", variable]} if where == "driver" else {}
    result = cli.run(*QUEUE_HERE, *on_node, "--no-python", "touch", "ran", **options)
    assert result.returncode == 125, result
    assert lack in " ".join(result.stderr.split()) and "--via ssh" in result.stderr, result
    assert not (cli.folder / "ran").exists()


@pytest.mark.parametrize("words", [("-n", "1"), WAYS["ssh"].words], ids=["local", "ssh"])
def test_other_jobs_never_load_ssl(cli, lab, words):
    python = cli.folder / cli.write(
        f'#!/bin/sh\nPYTHONPATH={cli.folder}/lib exec {sys.executable} "$@"', "python"
    )
    python.chmod(0o700)
    cli.write("raise SystemExit('ssl was imported')", "lib/ssl.py")
    login = lab.command("login", [])
    cli.run(*words, "--python", python, "-c", "pass", command=[python, "-m", "rankrun"], prefix=login).ok()
