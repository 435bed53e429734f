"""The ranks that rankrun lays out in an allocation, beside the tasks of the real srun."""

import json
import shlex
import sys
import textwrap

import pytest
from cluster.ways import Way
from support.running import RANKRUN

PYTHON, OURS = shlex.quote(sys.executable), shlex.join(RANKRUN)
# Files, since srun may mix the lines of its tasks.
RECORD = """
import json, os, sys
with open(f"{sys.argv[1]}-{os.environ['SLURM_PROCID']}.json", "w") as file:
    json.dump({name: value for name, value in os.environ.items() if name.startswith("SLURM")}, file)
"""
# These tell one step from the next, or say how it was bound to processors and GPUs.
OF_THE_STEP = ("_PORT", "_PID", "STEP_ID", "STEPID", "STEP_GPUS", "_BIND")
LAYOUT = "PROCID LOCALID NODEID GTIDS NTASKS NNODES TASKS_PER_NODE STEP_NODELIST JOB_NUM_NODES JOB_ID"


@pytest.fixture
def shell(cli, lab):
    """Runs a line of the shell under a command of Slurm's."""
    cli.write(RECORD, "record.py")

    def run(around, line):
        lab.restore()  # an earlier job that is still ending would change the layout
        return cli.run("-ec", line, command=["bash"], prefix=lab.command("login", shlex.split(around))).ok()

    return run


def recorded(cli, who, names=""):
    tasks = [json.loads(file.read_text()) for file in sorted(cli.folder.glob(f"{who}-*.json"))]
    assert tasks
    if names:
        return [[seen[f"SLURM_{name}"] for name in names.split()] for seen in tasks]
    return [{name: seen[name] for name in seen if not any(map(name.count, OF_THE_STEP))} for seen in tasks]


@pytest.mark.parametrize(
    ("request_", "srun", "ours"),
    [
        ("-N2 --ntasks-per-node=2 -c2 --gpus-per-task=1 -J 'a $b'", "", "--preload=json"),
        ("-N3 -n7", "", "--cold"),
        ("-N3 -n7 -m cyclic", "", "--preload=json"),
        ("-N2 --ntasks-per-node=4", "-n3", "-n3"),
        ("-N2 --exclusive", "--ntasks-per-node=2 -n4", "--nproc-per-node=2"),
    ],
)
def test_ranks_see_what_the_tasks_of_srun_do(cli, shell, request_, srun, ours):
    shell(f"salloc -Q {request_}", f"srun {srun} {PYTHON} record.py srun; {OURS} {ours} record.py ours")
    assert recorded(cli, "ours") == recorded(cli, "srun")


@pytest.mark.parametrize("request_", ["--ntasks-per-node=2", "-n4 --gpus-per-task=1"])
def test_spare_processors_do_not_crowd_the_ranks_onto_one_node(cli, shell, request_):
    line = f"echo $SLURM_TASKS_PER_NODE; {OURS} record.py ours"
    assert shell(f"salloc -Q -N2 --exclusive -m block,Pack {request_}", line).stdout == "3,1\n"
    assert recorded(cli, "ours", "NODEID") == [["0"], ["0"], ["1"], ["1"]]


def test_a_count_that_leaves_the_last_node_short_is_dealt_out_as_by_srun(cli, shell):
    cli.write(f"srun {PYTHON} record.py srun && {OURS} record.py ours", "job.sh")
    shell("env", "sbatch -Q --wait -n4 -N3 --ntasks-per-node=2 --wrap 'sh job.sh'")
    assert recorded(cli, "ours", LAYOUT) == recorded(cli, "srun", LAYOUT)


def test_a_heterogeneous_job_runs_on_all_its_components(cli, shell):
    line = f"srun --het-group=0,1 {PYTHON} record.py srun; {OURS} record.py ours"
    shell("salloc -Q -N1 -n2 --gpus-per-task=1 : -N2 -n3 -c2", line)
    assert recorded(cli, "ours", LAYOUT) == recorded(cli, "srun", LAYOUT)
    shares = [
        (seen.get("SLURM_GPUS_ON_NODE"), seen.get("SLURM_CPUS_PER_TASK")) for seen in recorded(cli, "ours")
    ]
    assert shares == [("2", None)] * 2 + [(None, "2")] * 3


def test_a_library_that_reads_its_task_as_it_is_imported_gets_the_ranks_own(cli, shell):
    cli.write("import os; TASK = os.environ['SLURM_PROCID'] + '/' + os.environ['SLURM_NTASKS']", "aware.py")
    result = shell("salloc -Q -N2 -n3", f"{OURS} --preload aware -c 'import aware; print(aware.TASK)'")
    assert result.lines == ["0/3", "1/3", "2/3"] and "reads SLURM_PROCID" in result.stderr


def test_a_restart_on_fewer_nodes_is_described_anew(cli, lab):
    code = """
        import os, time
        env = os.environ
        print(*(env["SLURM_" + name] for name in "PROCID NODEID NTASKS NNODES STEP_NODELIST".split()))
        time.sleep(600 * (env["TORCHELASTIC_RESTART_COUNT"] == "0"))
    """
    words = ("--via=slurm", "--nnodes=2:3", "--max-restarts=1", "--node-timeout=5", cli.write(code))
    job = cli.start(*words, prefix=lab.command("login", ["salloc", "-Q", "--no-kill", "-N3", "-n3"]))
    job.wait_for("3 3 node[1-3]", 3)
    lab.kill("node2")
    assert {"0 0 2 2 node[1,3]", "1 1 2 2 node[1,3]"} <= set(job.wait().ok().lines)


def test_a_rank_can_start_srun_and_rankrun(cli, shell):
    show = "import rankrun; p = rankrun.current(); print('{}', p.launcher, p.rank, p.world_size)"
    script = f"""
        {PYTHON} -c "{show.format("child")}"
        if [ $SLURM_PROCID = 3 ]; then
            srun --overlap -N2 -n2 {PYTHON} -c "{show.format("srun")}" | cat
            {OURS} -n 2 -c "{show.format("nested")}"
        fi
    """
    cli.write(script, "rank.sh")
    assert shell("salloc -Q -N2 --ntasks-per-node=2", f"{OURS} --no-python sh -e rank.sh").lines == [
        *(f"child rankrun {rank} 4" for rank in range(4)),
        *(f"nested rankrun {rank} 2" for rank in range(2)),
        *(f"srun slurm {rank} 2" for rank in range(2)),
    ]


@pytest.mark.parametrize("typed", [True, False], ids=["at-its-prompt", "as-its-task"])
def test_srun_with_a_terminal(cli, lab, typed):
    line = f"{OURS} --start-timeout 60 record.py ours"
    srun = "srun -N2 --ntasks-per-node=2 --pty " + ("bash --norc" if typed else line)
    code = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"
    cli.write(RECORD, "record.py")
    text = f"{line}; exit\n" * typed
    done = lab.run("login", [sys.executable, "-c", code, *shlex.split(srun)], cwd=cli.folder, input=text)
    assert done.returncode == 0, done.stdout
    assert recorded(cli, "ours", "PROCID NODEID STEP_ID") == [
        [str(rank), str(rank // 2), str(int(typed))] for rank in range(4)
    ]


@pytest.mark.parametrize("clean", [False, True])
def test_what_a_container_sets_stays_and_what_changes_later_arrives(cli, lab, clean):
    # A stand-in for srun --container-image, where the image's variables replace those that srun passes.
    wrapper = """
        import os, sys
        task = sys.argv.index("/bin/sh")
        os.execvp("srun", ["srun", *sys.argv[1:task], "env", "LD_LIBRARY_PATH=/image", *sys.argv[task:]])
    """
    program = f"""
        import os, rankrun

        def seen():
            return [os.environ.get(name) for name in ("LD_LIBRARY_PATH", "TZ", "node", "a.b")]

        with rankrun.Launcher(backend=None, cmd="./contained", clean_env={clean}) as launcher:
            print(*launcher.run(seen)[1])
            os.environ["TZ"] = "CET"
            print(*launcher.run(seen)[1])
    """
    cli.write(f"#!{sys.executable}" + textwrap.dedent(wrapper), "contained")
    (cli.folder / "contained").chmod(0o755)
    env = {"LD_LIBRARY_PATH": "/host", "TZ": "UTC", "node": "n", "a.b": "c"}
    prefix = lab.command("login", ["salloc", "-Q", "-N2"], env)
    result = cli.run(cli.write(program), command=[sys.executable], prefix=prefix).ok()
    rest = "None None" if clean else "n c"
    assert result.stdout.splitlines() == [f"/image UTC {rest}", f"/image CET {rest}"]


def test_without_the_controllers_answer_no_node_is_left_short_of_gpus(cli, lab):
    cli.write("#!/bin/sh\necho 'slurm_load_jobs error: Socket timed out' >&2; exit 1", "bin/scontrol")
    (cli.folder / "bin/scontrol").chmod(0o755)
    around = ("salloc", "-Q", "-N1", "-n2", "--gpus-per-task=1", "sh", "-c", 'PATH=$PWD/bin:$PATH "$@"', "sh")
    result = Way((), around).run(cli, lab, "-c", "print('ran')")
    assert result.returncode and not result.stdout, result
    assert "Socket timed out" in result.stderr and "--gpus-per-node" in result.stderr
