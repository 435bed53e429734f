"""A node gets rankrun from the driver, or says why not, over both connectors. The nodes are this machine."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.pythons import other_pythons

import rankrun
from rankrun._base.errors import AGENT_EXPLAINED
from rankrun._model.options import Options
from rankrun._transport import bootstrap, bundle, stub
from rankrun._transport.bootstrap import Ended, diagnosis
from rankrun._wire import secret

WHERE = ("-c", "import rankrun; print(rankrun.__file__)")
each_connector = pytest.mark.parametrize(
    "way",
    [
        pytest.param(("--hosts=localhost",), id="stdio"),
        pytest.param(
            ("--via=queue", """--cmd=sh -c 'exec "$@"'""", "--local-addr=127.0.0.1"), id="dial-back"
        ),
    ],
)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python that has no package."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin/python")


def wrapped(cli, before, python=sys.executable):
    """Returns the option for an interpreter that first runs a line of shell."""
    (cli.folder / cli.write(f'#!/bin/sh\n{before}\nexec {python} "$@"', "py")).chmod(0o755)
    return f"--python={cli.folder}/py"


def cause_of(cli, *words, **options):
    result = cli.run("--log-dir=logs", *words, **options)
    assert result.returncode == 125 and "Traceback" not in result.stderr, result
    return cli.report()["causes"][0]["message"]


@each_connector
def test_bare_nodes_that_share_a_home_get_one_copy_and_keep_it(cli, way, bare, state):
    nodes = () if len(way) == 1 else ("--nnodes=2",)
    lines = cli.run(*way, *nodes, f"--python={bare}", *WHERE).ok().lines
    [copy] = (state / "copies").iterdir()
    assert lines == [f"{copy}/rankrun/__init__.py"] * (2 if nodes else 1)
    assert copy.stat().st_mode & 0o777 == 0o700
    (copy / "kept").touch()
    cli.run(*way, f"--python={bare}", *WHERE).ok()
    assert (copy / "kept").exists()
    (copy / "cloudpickle/cloudpickle.py").unlink()  # as a cleaner of /tmp does
    cli.run(*way, f"--python={bare}", *WHERE).ok()
    assert (copy / "cloudpickle/cloudpickle.py").exists()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("_base/version.py", "", ""),
        ("_base/version.py", rankrun.__version__, "9" * len(rankrun.__version__)),
        ("_wire/survey.py", "    peer: str", "    new: int\n    peer: str"),
        ("_agent/copies.py", "_ALWAYS_KEPT = 5", "_ALWAYS_KEPT = 6"),
    ],
    ids=["same", "version", "build", "edit of one size"],
)
def test_a_nodes_own_rankrun_is_used_only_if_it_is_the_same(cli, state, file, old, new):
    own = Path(shutil.copytree(Path(rankrun.__file__).parent, cli.folder / "other/rankrun"))
    (own / file).write_text((own / file).read_text().replace(old, new))
    [used] = cli.run("--hosts=localhost", wrapped(cli, f"export PYTHONPATH={own.parent}"), *WHERE).ok().lines
    assert used.startswith(str(state / "copies" if old else own))
    assert (state / "copies").exists() == bool(old)


def test_a_function_and_a_ranks_children_find_the_copy(cli, bare, state):
    source = f"""
        import subprocess, sys, rankrun

        def where():
            code = "import rankrun, cloudpickle; print(rankrun.__file__, cloudpickle.__file__)"
            return subprocess.check_output([sys.executable, "-c", code], text=True)

        own = dict(python={bare!r}, clean_env=True, env=dict(PYTHONPATH="/other"))
        print(*rankrun.Launcher(hosts="localhost", backend=None, **own).run(where))
    """
    files = cli.python(cli.write(source)).ok().stdout.split()
    assert [file.startswith(f"{state}/copies/") for file in files] == [True, True]


def test_a_copy_has_bytecode_and_pytests_entry_point_as_an_installation_does(cli, bare, state):
    words = ("--hosts=localhost", f"--python={bare}", "-c", "import sys; print(sys.dont_write_bytecode)")
    assert cli.run(*words, env={"PYTHONDONTWRITEBYTECODE": "1"}).ok().lines == ["True"]
    [copy] = (state / "copies").iterdir()
    assert list(copy.glob("rankrun/_rank/__pycache__/*.pyc"))
    code = "from importlib.metadata import entry_points as all; print(all(group='pytest11')['rankrun'].value)"
    found = cli.run("-c", code, command=[bare], env={"PYTHONPATH": str(copy)})
    assert found.ok().lines == ["rankrun._testing.pytest.plugin"]


def test_old_copies_go_unless_they_are_in_use(cli, bare, state):
    (state / "copies").mkdir(0o700, parents=True)
    for number in range(7):
        mark = cli.folder / cli.write("", f"state/rankrun/copies/old{number}/last-used")
        os.utime(mark, (number, number))
    with open(state / "copies/old0/last-used") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        cli.run("--hosts=localhost", f"--python={bare}", *WHERE).ok()
    assert sorted(copy.name[3:] for copy in state.glob("copies/old*")) == [*"03456"]


def test_without_a_home_the_copy_goes_to_a_private_folder_in_tmp(cli, bare):
    python = wrapped(cli, f"export XDG_STATE_HOME=/dev/null TMPDIR={cli.folder}", bare)
    spare = cli.folder / f"rankrun-{os.getuid()}"
    assert cli.run("--hosts=localhost", python, *WHERE).ok().stdout.startswith(f"{spare}/copies/")
    spare.chmod(0o777)
    assert f"{spare} (it is open to other users)" in cause_of(cli, "--hosts=localhost", python, *WHERE)


def test_a_disk_that_takes_no_more_is_named_and_keeps_nothing(cli, bare, state):
    python = wrapped(cli, f"ulimit -f 8; export TMPDIR={cli.folder}", bare)
    message = cause_of(cli, "--hosts=localhost", python, *WHERE)
    assert f"cannot store its copy there, in {state} (File too large)" in message
    assert list(cli.folder.glob("**/copies/*")) == []


def test_a_cut_line_is_named_and_keeps_nothing(bare, state):
    script = bootstrap.over_stdio(Options(python=bare))
    done = subprocess.run(["sh", "-c", script], input=b"\0\0\1\0half", capture_output=True, timeout=60)
    assert done.stdout == stub.WANTED and not state.exists()
    assert "connection broke" in diagnosis(bootstrap.ended_in(done.stderr.decode()), Options())


def test_a_bundle_that_lacks_the_secrets_signature_is_not_used(cli, bare, state):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        ticket = secret.Ticket(b"k" * secret.SIZE, server.getsockname()[1], ["127.0.0.1"])
        script = bootstrap.dialling_back(Options(python=bare), "0")
        node = cli.start("-c", script, command=["sh"], env={secret.TICKET_VARIABLE: ticket.written()})
        with server.accept()[0] as call:
            assert ticket.secret not in call.recv(4096)
            unsigned = bytes(secret.SIZE) + bundle._packed()
            call.sendall(len(unsigned).to_bytes(4, "big") + unsigned)
        assert "no whole copy of rankrun" in node.wait().stderr and not state.exists()


def test_the_nodes_own_python_stands_in_for_one_that_it_lacks(cli, bare):
    code = "import sys; from rankrun._cli.main import main; sys.executable = '/no/python'; main()"
    words = ("-c", code, "--hosts=localhost", "-c", "import sys; print(sys.executable)")
    result = cli.python(*words, env={"PATH": f"{os.path.dirname(bare)}:/usr/bin:/bin"})
    assert result.ok().lines == [f"{bare}3"]


@pytest.mark.parametrize("other", other_pythons(*{10, 11, 12} - {sys.version_info.minor})[:1])
def test_a_function_needs_its_python_in_the_ranks_and_not_in_the_agent(cli, bare, other):
    """`env` changes PATH only for the ranks, as an --envfile does that comes with the project."""
    source = """
        import os, sys, rankrun
        os.environ["PATH"] = f"{sys.argv[1]}:/usr/bin:/bin"
        own = dict(python="python3", envfile="env.sh", env=dict(PATH=f"{sys.argv[2]}:/usr/bin:/bin"))
        print(*rankrun.Launcher(hosts="localhost", backend=None, **own).run(lambda: sys.version_info[1]))
    """
    cli.write("", "env.sh")
    (cli.folder / "other").mkdir()
    (cli.folder / "other/python3").symlink_to(other)
    folders = [cli.folder / "other", os.path.dirname(bare)]
    assert cli.python(cli.write(source), *folders).ok().lines == [str(sys.version_info.minor)]
    result = cli.python(cli.write(source), *reversed(folders))
    assert result.returncode == 1 and "Name a matching interpreter" in result.stderr, result


@pytest.mark.parametrize("python", other_pythons(9) + other_pythons(7, major=2))
def test_an_old_python_is_named(cli, python):
    message = cause_of(cli, "--hosts=localhost", f"--python={python}", *WHERE)
    assert f"its {python} is Python " in message and "needs 3.10 or later" in message


@pytest.mark.parametrize("shell", list(filter(shutil.which, ["tcsh", "bsd-csh", "bash"])))
def test_the_command_suits_a_logins_shell(cli, bare, shell):
    login = f"""--cmd=sh -c 'for last; do :; done; exec {shell} -c "$last"'"""
    cli.write("export SAID=yes", "env.sh")
    words = ("--via=ssh", "--hosts=localhost", login, f"--python={bare}", "--envfile=env.sh")
    assert cli.run(*words, "--no-python", "printenv", "SAID").ok().lines == ["yes"]


def test_the_stubs_own_constants_are_rankruns():
    source = Path(stub.__file__).read_text()
    assert stub.EXPLAINED == AGENT_EXPLAINED and secret.TICKET_VARIABLE in source
    assert source.count("@") == 1  # in its docstring


def test_an_agents_own_explanation_is_passed_on_as_it_is(cli):
    without_ticket = """--cmd=sh -c 'sed /^export/d "$2" | sh -s "$3"'"""
    result = cli.run("--via=queue", without_ticket, "--local-addr=127.0.0.1", "--log-dir=logs", "-c", "pass")
    assert result.returncode == 125, result
    [cause] = cli.report()["causes"]
    assert "did not pass on RANKRUN_TICKET" in cause["message"] and "status" not in cause["message"]


def test_the_status_and_not_the_wording_marks_an_explanation():
    assert diagnosis(Ended(0, AGENT_EXPLAINED, "Any words."), Options()) == "Any words."
    assert diagnosis(Ended(0, 1, "the wrapper failed"), Options()).startswith("rankrun's agent there ended")
