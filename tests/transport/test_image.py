"""--image on the real Apptainer."""

import json
import re
import signal
import subprocess

import psutil
import pytest
from cluster.ways import SSH, WAYS, each_way
from support import containers
from support.containers import NAMED
from support.waiting import alive, until

pytestmark = pytest.mark.slow

# Each rank says what it finds, leaves a file and a child behind, and meets the others at the master's port.
LOOK = """
    import importlib.util, json, os, socket, subprocess, sys
    import of_the_image, of_the_project
    env = os.environ
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    open(f"rank {env['RANK']}.txt", "w").close()
    found = {
        "python": sys.executable,
        "paths": [env["PATH"], env["LD_LIBRARY_PATH"].split(":")[0], env.get("VIRTUAL_ENV")],
        "given": [env.get("gpus"), env.get("GIVEN")],
        "leaked": [name for name in ("of_the_home", "psutil") if importlib.util.find_spec(name)],
        "cwd": os.getcwd(),
        "master": env["MASTER_ADDR"],
        "input": sys.stdin.read() if env["RANK"] == "0" else "",
    }
    print(json.dumps(found))
"""
OUTSIDE = {"gpus": "a 'b' $(c)\nd=", "LD_LIBRARY_PATH": "/outside", "VIRTUAL_ENV": "/outside"}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    containers.require_apptainer()
    return containers.make_image(tmp_path_factory.mktemp("an 'image'"))


def looking(cli, image):
    """Gives the words and the variables for LOOK."""
    cli.write("", "of_the_project.py")
    version = subprocess.check_output([containers.SYSTEM_PYTHON, "-V"], text=True).split()[1]
    cli.write("", f".local/lib/python{version.rpartition('.')[0]}/site-packages/of_the_home.py")
    variables = NAMED | OUTSIDE | {"PYTHONUSERBASE": str(cli.folder / ".local")}
    return ["--image", image, "--env", "GIVEN=1", cli.write(LOOK)], variables


def check(output, cli, ranks):
    found = [json.loads(line) for line in re.findall(r"{.*}", output)]
    assert len(found) == len(list(cli.folder.glob("rank *.txt"))) == ranks
    for one in found:
        assert one["python"] == "/opt/image/bin/python3"
        assert one["paths"] == ["/opt/image/bin:/usr/bin", "/opt/image/lib", None]
        assert (one["given"], one["leaked"]) == ([OUTSIDE["gpus"], "1"], [])
    return found


def test_on_this_machine(cli, image):
    cli.folder /= 'a "project", with: marks'
    words, variables = looking(cli, image)
    # Nothing but rankrun's own mounts shows it the project and the state folder.
    variables["RANKRUN_CONTAINER"] += " --no-mount tmp,home,cwd"
    found = check(
        cli.run("-n", 2, *words, env=variables | {"TMPDIR": None}, input="typed").ok().stdout, cli, 2
    )
    assert {(one["cwd"], one["master"]) for one in found} == {(str(cli.folder), "127.0.0.1")}
    assert sorted(one["input"] for one in found) == ["", "typed"]


@each_way("ssh", "slurm", "openmpi", "mpich", "queue")
def test_on_nodes(cli, lab, image, way):
    words, variables = looking(cli, image)
    found = check(way.run(cli, lab, *words, env=variables).ok().stdout, cli, 3)
    assert {one["cwd"] for one in found} == {str(cli.folder)}


def test_in_a_copy_of_the_project(cli, lab, image):
    words, variables = looking(cli, image)
    found = check(SSH.run(cli, lab, "--ship", "always", *words, env=variables).ok().stdout, cli, 3)
    assert all("/rankrun/projects/" in one["cwd"] for one in found)


def test_submitted(cli, login, image):
    words, variables = looking(cli, image)
    login("submit", "--nodes", 2, "--log-dir", "logs", *words, **variables).wait().ok()
    until((cli.folder / "logs/report.json").exists, "the job to end", 120)
    assert cli.report()["status"] == "ok"
    check("".join(log.read_text() for log in cli.folder.glob("logs/rank-*.log")), cli, 2)


def test_a_function_and_a_failure(cli, image):
    program = f"""
        import rankrun
        def work(fail):
            import of_the_image
            assert not (fail and rankrun.current().rank), "bad batch"
            return of_the_image.__file__
        with rankrun.Launcher(2, image={str(image)!r}) as launcher:
            print(*launcher.run(work, False))
            launcher.run(work, True)
    """
    result = cli.python(cli.write(program), env=NAMED)
    assert result.stdout.count("/opt/image/lib/") == 2 and "AssertionError: bad batch" in result.stderr, (
        result
    )


def test_slurms_signal_reaches_the_ranks_once_and_no_command_shows_a_secret(cli, lab, image):
    program = """
        import os, signal, time
        def save(*_):
            print("saving")
            time.sleep(1)  # in which a second signal would show
            print("saved")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        print("job", os.environ["SLURM_JOB_ID"], "runs")
        time.sleep(600)
    """
    job = WAYS["slurm"].start(
        cli, lab, "--image", image, "--env", "B=1", cli.write(program), env=NAMED | {"A": "hush"}
    )
    job.wait_for(" runs", 3)
    processes = [psutil.Process(pid) for host in lab.nodes for pid in lab.processes(host)]
    (ticket,) = {process.environ().get("RANKRUN_TICKET") for process in processes} - {None}
    for process in processes:
        assert not re.search(f"hush|{ticket.split(',')[0]}", " ".join(process.cmdline()))
    lab.run("login", ["scancel", "--signal=TERM", re.search(r"job (\d+) runs", job.stdout)[1]], check=True)
    result = job.wait()
    assert (result.stdout.count("saving"), result.stdout.count("saved")) == (3, 3), result


def test_the_container_ends_with_a_killed_rankrun(cli, image):
    job = cli.start(
        "--image", image, "-n", 2, "--grace", 0, "-c", "import time; print('up'); time.sleep(600)", env=NAMED
    )
    inside = job.wait_for("up", 2).descendants()
    assert any("Apptainer" in process.cmdline()[0] for process in inside)
    job.signal(signal.SIGKILL)
    until(lambda: not any(map(alive, inside)), "the container to end", 60)


def test_what_is_missing_is_named_with_its_cure(cli, image, tmp_path_factory):
    def failure(*words, **env):
        result = cli.run(*words, "-c", "pass", env=NAMED | env)
        assert result.returncode == 125, result
        return " ".join(result.stderr.split())

    assert f"the image {cli.folder}/no.sif does not exist there. Put it" in failure("--image", "no.sif")
    said = failure("--image", cli.write("no image", "bad.sif"))
    assert (
        "apptainer ended with status 255 while it ran bad.sif. Check" in said
        and "format not recognized" in said
    )
    assert "has no /opt/none/python, or that does not start" in failure(
        "--image", image, "--python", "/opt/none/python"
    )
    bare = containers.make_image(tmp_path_factory.mktemp("bare"), path="/opt/tools")
    (bare / "opt/tools").mkdir()
    for tool in ("tail", "tr"):
        (bare / "opt/tools" / tool).symlink_to(f"/usr/bin/{tool}")
    assert "has no python3 or python on its PATH, or that does not start. Name" in failure("--image", bare)
