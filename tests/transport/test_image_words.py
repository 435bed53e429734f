"""The words of --image for each runtime. Docker, podman and pyxis are stand-ins here."""

import os
import shutil

import pytest
from cluster.ways import WAYS
from support import container_stand_in as stand_in
from support.container_stand_in import IMAGE

from rankrun._model.options import Options
from rankrun._transport.container import pyxis

SHOW = ["-c", "import os; e = os.environ; print(e['IN_IMAGE'], e['SECRET'], e.get('LD_LIBRARY_PATH'))"]
OUTSIDE = {"SECRET": "hush", "LINES": "a\nhush=", "LD_LIBRARY_PATH": "/outside"}


@pytest.fixture
def tools(cli):
    """A folder that can be all of PATH, and has no runtime of this machine's."""
    folder = cli.folder / "tools"
    folder.mkdir()
    for name in ("awk", "id", "mkdir", "sed", "tail", "tr"):
        (folder / name).symlink_to(shutil.which(name))
    return folder


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def run(cli, tools, image=IMAGE, *words, **env):
    return cli.run(
        "--via", "local", "--image", image, *words, *SHOW, env={"PATH": str(tools)} | OUTSIDE | env
    )


def test_docker(cli, tools):
    stand_in.install(tools, "docker", "podman")
    assert run(cli, tools, f"docker://{IMAGE}").ok().lines == ["1 hush None"]
    executable(tools / "nvidia-smi", "echo GPU-a; echo GPU-b")
    run(cli, tools, STAND_IN_INFO="[name=rootless]", RANKRUN_CONTAINER="docker --volume '/a b:/c'").ok()
    run(cli, tools, SLURM_JOB_ID="7").ok()
    plain, rootless, in_slurm = stand_in.calls(tools)
    assert plain["argv"][0].endswith("docker") and "hush" not in " ".join(plain["argv"][:-3])
    assert plain["rm"] and {plain[kind] for kind in ("network", "ipc", "pid", "uts")} == {"host"}
    assert {str(cli.folder), os.environ["XDG_STATE_HOME"] + "/rankrun"} <= set(plain["mount"])
    assert (plain["user"], plain["gpus"]) == (f"{os.getuid()}:{os.getgid()}", None)
    assert (rootless["user"], rootless["gpus"], rootless["volume"]) == (None, "all", ["/a b:/c"])
    assert in_slurm["gpus"] == '"device=GPU-a,GPU-b"'


def test_podman_takes_over_where_docker_is_refused(cli, tools):
    refused = {"STAND_IN_INFO": "permission denied while trying to connect to the Docker daemon socket"}
    stand_in.install(tools, "docker")
    said = run(cli, tools, **refused).stderr
    assert "its Docker cannot be used. Start the daemon" in said and refused["STAND_IN_INFO"] in said
    stand_in.install(tools, "podman")
    executable(tools / "nvidia-smi", "echo GPU-a")
    assert run(cli, tools, **refused).ok().lines == ["1 hush None"]
    (call,) = stand_in.calls(tools)
    assert call["argv"][0].endswith("podman") and "nvidia.com/gpu=all" in call["device"] and not call["user"]
    result = run(cli, tools, "mistyped", **refused)
    assert result.returncode == 125 and "podman: pull access denied for mistyped" in result.stderr
    assert "podman ended with status 125 while it ran mistyped. Check the image's name" in result.stderr


@pytest.mark.parametrize("name", ["apptainer", "singularity"])
def test_apptainer_comes_first_and_is_told_of_gpus_and_of_the_registry(cli, tools, name):
    stand_in.install(tools, "docker")
    executable(tools / "nvidia-smi", "echo GPU-a")
    executable(tools / name, f'printf "%s\\n" "$@" > {tools}/words; exit 255')
    run(cli, tools, "python:3.12")
    words = (tools / "words").read_text().splitlines()
    assert words[0] == "exec" and words[-7:-3] == ["--nv", "docker://python:3.12", "/bin/sh", "-c"]


@pytest.mark.parametrize(
    ("words", "runtime", "status", "text"),
    [
        (["a:1"], "", 125, "needs apptainer, singularity, docker or podman, which the node does not have"),
        (["a.sif"], "", 125, "needs apptainer or singularity, which"),
        (["a:1"], "/no/apptainer", 125, "needs /no/apptainer, which"),
        (["a.sif"], "docker", 2, "names docker, which cannot run a.sif here. That takes apptainer or"),
        (["a:1"], "pyxis", 2, "names pyxis, which cannot run a:1 here"),
        (["a:1"], "lxc run", 2, "RANKRUN_CONTAINER must begin with one of apptainer,"),
        (["a:1"], "docker '", 2, "Check its quotes."),
        (["a:1", "--keep-warm", "5"], "", 2, "--keep-warm cannot be used with --image"),
        (["a:1", "--image=--privileged"], "", 2, "--image --privileged is no image"),
    ],
)
def test_refusals(cli, tools, words, runtime, status, text):
    result = run(cli, tools, *words, RANKRUN_CONTAINER=runtime)
    assert result.returncode == status and text in " ".join(result.stderr.split()), result


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("python:3.12", "python:3.12"),
        ("pytorch/pytorch", "pytorch/pytorch"),
        ("docker.io/pytorch/pytorch", "registry-1.docker.io#pytorch/pytorch"),
        ("docker://a.test/b/c:1", "a.test#b/c:1"),
        ("a.test#b/c:1", "a.test#b/c:1"),
        ("localhost:5000/b", "localhost:5000#b"),
        ("/a/b.sqsh", "/a/b.sqsh"),
    ],
)
def test_pyxis_has_its_own_way_to_name_a_registry(given, name):
    assert f"--container-image={name}" in pyxis.flags(Options(image=given))


def test_pyxis(cli, lab):
    srun = stand_in.install(cli.folder / "tools", "srun") / "srun"

    def run(image, *words, **options):
        return WAYS["slurm"].run(cli, lab, "--cmd", srun, "--image", image, *words, env=OUTSIDE, **options)

    assert run(IMAGE, *SHOW).ok().stdout.count("1 hush None") == 3
    (call,) = stand_in.calls(srun.parent)
    assert (
        f"{cli.folder}:{cli.folder}" in call["container_mounts"].split(",") and call["container_mount_home"]
    )
    said = " ".join(run("mistyped", *SHOW).stderr.split())
    assert "If pyxis failed, check the image's name" in said and "failed to import docker image" in said
    assert "needs apptainer or singularity" in run("a.sif", *SHOW).stderr
    (cli.folder / "$(a)").mkdir()
    assert "pyxis cannot mount" in run(IMAGE, *SHOW, cwd=cli.folder / "$(a)").stderr
