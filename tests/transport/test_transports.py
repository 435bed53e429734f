"""A job is the same job on every transport."""

import json
import os
import socket
import sys

import psutil
import pytest
from cluster import MPI4PY_ON_MPICH, MPI4PY_ON_OPENMPI
from cluster.ways import SSH, WAITER, WAYS, StdioWay, Way, each_way, hosts_of_waiters
from support.waiting import until

import rankrun

AWKWARD = [
    "",
    "a b",
    "it's",
    '"$HOME"',
    "`id`",
    "$(id)",
    "two\nlines",
    "\\n",
    "*",
    ":",
    "-n",
    "é\udcff",
    "JOB=1:2",
]
SHOW = """
import json, os, socket, sys
print(json.dumps({"host": socket.gethostname(), "args": sys.argv[1:], "cwd": os.getcwd(), **os.environ}))
"""


def shown(result):
    return sorted(map(json.loads, result.ok().stdout.splitlines()), key=lambda seen: int(seen["RANK"]))


@each_way()
def test_arguments_and_variables_arrive_byte_for_byte(cli, lab, way):
    folder = cli.folder / "a 'folder' with $pace"
    cli.write(SHOW, f"{folder.name}/show.py")
    if way is WAYS["queue"]:
        folder = cli.folder  # Kaldi's scripts do not quote the folder either
        cli.write(SHOW, "show.py")
    inherited = {f"INHERITED_{index}": value for index, value in enumerate(AWKWARD)}
    given = {f"GIVEN_{index}": value for index, value in enumerate(AWKWARD)}
    words = [f"--env={name}={value}" for name, value in given.items()]
    result = way.run(cli, lab, *words, "show.py", *AWKWARD, env=inherited | {"DISPLAY": ":7"}, cwd=folder)
    assert result.stderr == ""
    ranks = shown(result)
    assert len(ranks) == 3
    for seen in ranks:
        assert (seen["args"], seen["cwd"]) == (AWKWARD, str(folder))
        assert {name: seen.get(name) for name in inherited | given} == inherited | given
        assert not [name for name in seen if name.startswith(("RANKRUN_TICKET", "PMI_", "OMPI_COMM_WORLD"))]
        assert way is not SSH or "DISPLAY" not in seen
    assert not list(folder.glob(".rankrun-*"))


@each_way()
def test_no_command_line_shows_an_argument_a_variable_or_the_secret(cli, lab, way):
    job = way.start(cli, lab, cli.write(WAITER), "private-argument", env={"TOKEN": "private-value"})
    hosts_of_waiters(job)
    tickets, lines = set(), []
    for host in lab.hosts:
        for process in map(psutil.Process, lab.processes(host)):
            try:
                tickets.add(process.environ().get("RANKRUN_TICKET", "").partition(",")[0])
                lines.append(" ".join(process.cmdline()))
            except psutil.NoSuchProcess:
                continue
    secrets = tickets - {""}
    assert len(secrets) == (not isinstance(way, StdioWay))
    assert not [line for line in lines if any(text in line for text in ("private-value", *secrets))]
    # The ranks' own, and what the user typed.
    assert sum("private-argument" in line for line in lines) == 3 + 1 + bool(way.around)
    cli.write("", "finish")
    job.wait().ok()


@each_way("ssh", "slurm")
def test_input_and_large_output_are_whole(cli, lab, way):
    code = "import sys; text = sys.stdin.read(); print(len(text)); print(('x' * 999 + '\\n') * 3000, end='')"
    result = way.run(cli, lab, "-c", code, input="y" * 300_000).ok()
    assert result.lines == ["0", "0", "300000", *["x" * 999] * 9000]


@each_way()
def test_a_launcher_returns_results_by_rank(cli, lab, way):
    options = dict(zip((word.strip("-") for word in way.words[::2]), way.words[1::2], strict=True))
    options |= {name: int(options[name]) for name in ("n", "nnodes") if name in options}
    script = f"""
        import os, socket, rankrun

        def where(blob):
            return rankrun.current().rank, socket.gethostname(), os.getppid(), blob[::-1]

        def fail():
            assert rankrun.current().rank != 2, "on purpose"

        with rankrun.Launcher(backend=None, **{options}) as launcher:
            blob = os.urandom(3 << 20)
            first = launcher.run(where, blob)
            assert [(rank, back) for rank, _, _, back in first] == [(rank, blob[::-1]) for rank in range(3)]
            try:
                launcher.run(fail)
            except rankrun.JobFailed as error:
                print(repr(error.__cause__), error.report.causes[0].host == first[2][1])
            assert launcher.run(where, blob) == first
    """
    result = cli.python(cli.write(script), prefix=lab.command("login", way.around))
    assert result.ok().stdout == "AssertionError('on purpose') True\n"


def test_a_login_banner_is_harmless(cli, lab):
    with lab.login_noise():
        result = SSH.run(cli, lab, "--no-python", "hostname")
    assert (result.ok().lines, result.stderr) == (["node1", "node1", "node2"], "")


@each_way("ssh", "slurm")
def test_an_envfile_provides_the_interpreter_and_reaches_the_ranks(cli, lab, way):
    cli.write(f'#!/bin/sh\nexec {sys.executable} "$@"\n', "bin/site-python")
    (cli.folder / "bin/site-python").chmod(0o755)
    cli.write('echo loading; PATH="$PWD/bin:$PATH"; SOURCED_ON=$(hostname)', "it's env!.sh")
    result = way.run(cli, lab, "--python=site-python", "--envfile=it's env!.sh", "-c", SHOW)
    assert [seen["SOURCED_ON"] == seen["host"] for seen in shown(result)] == [True] * 3


@each_way("ssh", "slurm")
def test_a_clean_environment_forwards_almost_nothing(cli, lab, way):
    result = way.run(cli, lab, "--clean-env", "--env=KEPT=1", "-c", SHOW, env={"DROPPED": "1"})
    assert {("KEPT" in seen, "DROPPED" in seen, "HOME" in seen) for seen in shown(result)} == {
        (True, False, True)
    }


@pytest.mark.parametrize(
    ("around", "words", "expected"),
    [
        ("salloc -Q -N3 -n6", "", "1:0 1:1 1:2 1:3 2:0 3:0"),
        ("salloc -Q -N2 --ntasks-per-node=2 -c2", "", "1:0 1:1 2:0 2:1"),
        ("salloc -Q -N3 -n7 -m cyclic", "", "1:0 2:0 3:0 1:1 2:1 1:2 1:3"),
        ("salloc -Q -N3 -n7 -m plane=2", "", "1:0 1:1 2:0 2:1 3:0 1:2 1:3"),
        ("salloc -Q -N2", "--nproc-per-node=2", "1:0 1:1 2:0 2:1"),
        ("srun -N2 -n4 --ntasks-per-node=2 -m cyclic", "", "1:0 2:0 1:1 2:1"),
        ("srun -N2", "--nproc-per-node=2", "1:0 1:1 2:0 2:1"),
        ("mpirun.openmpi --host node1:2,node2", "", "1:0 1:1 2:0"),
        ("mpirun.mpich -hosts node1,node2 -n 2", "--nproc-per-node=2", "1:0 1:1 2:0 2:1"),
    ],
)
def test_the_layout_is_the_schedulers(cli, lab, around, words, expected):
    lab.restore()
    # Files, since a launcher may mix the lines of its tasks.
    script = cli.write(SHOW.replace("print(", 'open(os.environ["RANK"] + ".json", "w").write('))
    Way(tuple(words.split()), tuple(around.split())).run(cli, lab, script).ok()
    ranks = [json.loads(file.read_text()) for file in sorted(cli.folder.glob("?.json"))]
    assert " ".join(f"{seen['host'][-1]}:{seen['LOCAL_RANK']}" for seen in ranks) == expected
    assert {int(seen["GROUP_RANK"]) + 1 == int(seen["host"][-1]) for seen in ranks} == {True}
    if around.startswith("srun"):
        assert {seen["SLURM_STEP_ID"] for seen in ranks} == {"0"}
    if "-c2" in around:
        assert {(seen["SLURM_CPUS_PER_TASK"], seen["SLURM_CPUS_ON_NODE"]) for seen in ranks} == {("2", "4")}


def test_a_batch_script_uses_its_allocation(cli, lab):
    cli.write(SHOW, "show.py")
    line = f"{os.path.dirname(sys.executable)}/rankrun show.py > out 2>&1; echo $? > status"
    lab.run("login", ["sbatch", "-w", "node[2-3]", "--ntasks-per-node=2", "--wrap", line], cwd=cli.folder)
    status = cli.folder / "status"
    assert until(lambda: status.exists() and status.read_text(), "the batch job") == "0\n"
    hosts = sorted(json.loads(line)["host"] for line in (cli.folder / "out").read_text().splitlines())
    assert hosts == ["node2", "node2", "node3", "node3"]


@pytest.mark.parametrize(
    ("request_", "counts"),
    [
        ("-N2 --gres=gpu:2", [2, 2]),
        ("-N2 --gpus=4", [2, 2]),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", [2, 2]),
        ("-N2 -n3 --gpus-per-task=1", [2, 1]),
    ],
)
def test_a_node_gets_all_the_gpus_of_its_allocation(cli, lab, request_, counts):
    ranks = shown(
        Way(("--nproc-per-node=gpu",), ("salloc", "-Q", *request_.split())).run(cli, lab, "-c", SHOW)
    )
    visible = [len(seen["CUDA_VISIBLE_DEVICES"].split(",")) for seen in ranks]
    assert visible == [count for count in counts for _ in range(count)]


@pytest.mark.parametrize(
    ("way", "env"),
    [
        pytest.param(WAYS["openmpi"], MPI4PY_ON_OPENMPI, id="openmpi"),
        pytest.param(
            Way((*WAYS["openmpi"].words, "--clean-env", "--env=MPI4PY_MPIABI=openmpi")),
            {},
            id="openmpi-clean",
        ),
        pytest.param(WAYS["mpich"], MPI4PY_ON_MPICH, id="mpich"),
        pytest.param(Way(("--cmd=srun --mpi=pmi2",), WAYS["slurm"].around), MPI4PY_ON_MPICH, id="slurm"),
    ],
)
def test_mpi4py_sees_the_job_as_its_world(cli, lab, way, env):
    pytest.importorskip("mpi4py")
    code = (
        "import os; from mpi4py.MPI import COMM_WORLD as world\n"
        "print(os.environ['RANK'], world.rank, world.size, world.allreduce(world.rank))"
    )
    result = way.run(cli, lab, "--mpi-ranks", "-c", code, env=env)
    assert result.ok().lines == ["0 0 3 3", "1 1 3 3", "2 2 3 3"]


def test_a_launcher_that_ends_the_job_for_mpi_abort_is_named(cli, lab):
    pytest.importorskip("mpi4py")
    code = "from mpi4py.MPI import COMM_WORLD as world; world.rank == 2 and world.Abort(7); world.Barrier()"
    result = WAYS["mpich"].run(cli, lab, "--mpi-ranks", "-c", code, env=MPI4PY_ON_MPICH)
    assert result.returncode == 125
    assert "mpirun.mpich ended with status 7" in result.stderr and "rank calls MPI_Abort" in result.stderr


def test_logins_past_the_bound_wait_their_turn(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr("rankrun._transport.stdio.MAX_LOGINS", 1)
    cli.write('mkdir busy || exit 255; sleep 0.2; rmdir busy; exec sh -c "$7"', "ssh.sh")
    launcher = rankrun.Launcher(hosts="n[1-3]", cmd="sh ssh.sh", timeout=60)
    assert [rank.host for rank in launcher.run_script(cli.write("")).ranks] == ["n1", "n2", "n3"]


def test_many_nodes_fit_under_a_low_soft_limit_on_files(cli):
    cli.write('exec sh -c "$7"', "ssh.sh")
    limited = ["sh", "-c", 'ulimit -S -n 32; exec "$@"', "sh"]
    result = cli.run("--hosts=n[1-12]", "--cmd=sh ssh.sh", "--no-python", "echo", "ran", prefix=limited)
    assert result.ok().lines == ["ran"] * 12


def test_open_mpi_does_not_pin_an_agent(cli, lab):
    code = "import os; print(len(os.sched_getaffinity(0)))"
    assert WAYS["openmpi"].run(cli, lab, "-c", code).ok().lines == [str(len(os.sched_getaffinity(0)))] * 3


def test_strangers_at_the_port_do_not_disturb_the_job(cli):
    cli.write('shift; while [ ! -e submit ]; do sleep 0.02; done; exec "$@"', "late.sh")
    job = cli.start(
        "--via=queue", "--cmd=sh late.sh", "--local-addr=127.0.0.1", "-n2", "--no-python", "echo", "ran"
    )
    [port] = until(lambda: [c.laddr.port for c in psutil.Process(job.pid).net_connections() if not c.raddr])
    with socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.sendall(b"x")
        with socket.create_connection(("127.0.0.1", port)) as noisy:
            noisy.sendall(bytes(range(256)) * 4)
        [ticket] = until(lambda: list(cli.folder.glob(".rankrun-*/agent.sh")))
        assert (ticket.stat().st_mode & 0o777, ticket.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        cli.write("", "submit")
        assert job.wait().ok().lines == ["ran", "ran"]


def test_srun_takes_a_long_list_of_nodes_from_a_file_in_its_order(cli, lab):
    script = """
        import socket, rankrun
        from rankrun._transport import slurm

        slurm.LONGEST_LIST = 0
        print(*rankrun.Launcher(via="slurm", hosts="node3,node1,node2", backend=None).run(socket.gethostname))
    """
    (cli.folder / "tmp").mkdir()
    login = lab.command("login", ["salloc", "-Q", "-N3"], {"TMPDIR": str(cli.folder / "tmp")})
    assert cli.python(cli.write(script), prefix=login).ok().stdout == "node3 node1 node2\n"
    assert not list(cli.folder.glob("tmp/rankrun-hosts-*"))


def test_a_list_of_nodes_may_be_longer_than_an_argument_can(cli):
    hosts = [f"{number}-{'x' * 200}" for number in range(700)]
    srun = '#!/bin/sh\nfor word; do case $word in --nodelist=*) cp "${word#*=}" listed;; esac; done; exit 1'
    (cli.folder / cli.write(srun, "stand-in")).chmod(0o755)
    words = ["--via=slurm", "--cmd=./stand-in", "--local-addr=127.0.0.1"]
    result = cli.run(*words, "--hostfile", cli.write("\n".join(hosts), "hosts"), "--no-python", "true")
    assert "stand-in ended with status 1" in result.stderr, result
    assert (cli.folder / "listed").read_text().split() == hosts
