"""Stand-ins for docker, podman and an srun with pyxis, which isolate nothing. Each goes by its file's name.

They are written from docker-run(1) of 20.10, podman-run(1) of 4.3 and the source of pyxis, and refuse a flag
that those lack. Like the real ones they pass on only the standard streams, and only the variables that they
should. Each start adds a line of JSON to `calls`, beside the command. The only image is IMAGE.
"""

import argparse
import csv
import json
import os
import subprocess
import sys

IMAGE = "registry.test/team/image:1"
OF_THE_IMAGE = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "IN_IMAGE": "1"}


def install(folder, *names):
    """Returns the folder, for PATH."""
    folder.mkdir(exist_ok=True)
    for name in names:
        code = f"import runpy; runpy.run_path({__file__!r})['main']()"
        (folder / name).write_text(f"#!{sys.executable}\n{code}\n")
        (folder / name).chmod(0o755)
    return folder


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def main():
    name, words = os.path.basename(sys.argv[0]), sys.argv[1:]
    if name == "srun":
        _srun(words)
    elif words[0] == "info":
        said = os.environ.get("STAND_IN_INFO", "[name=seccomp,profile=default]")
        sys.exit(print(said) if said.startswith("[") else said)
    else:
        _run(name, words)


def _record(given):
    with open(os.path.join(os.path.dirname(sys.argv[0]), "calls"), "a") as file:
        print(json.dumps(vars(given) | {"argv": sys.argv}), file=file)


def _run(name, words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("rm", "interactive"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in "log-driver network ipc pid uts workdir entrypoint user gpus pids-limit".split():  # noqa: SIM905
        parser.add_argument(f"--{flag}")
    for flag in ("mount", "volume", "env", "device", "group-add", "ulimit", "security-opt"):
        parser.add_argument(f"--{flag}", action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    assert words[0] == "run"
    given = parser.parse_args(words[1:])
    mounts = [dict(field.split("=", 1) for field in row) for row in csv.reader(given.mount)]
    given.mount = [mount["destination"] for mount in mounts]
    assert all(os.path.exists(mount["source"]) for mount in mounts), "bind source path does not exist"
    assert len(set(given.mount)) == len(mounts), "Duplicate mount point"
    _record(given)
    if given.image != IMAGE:
        print(f"{name}: pull access denied for {given.image}", file=sys.stderr)
        sys.exit(125)
    env = OF_THE_IMAGE | {name: os.environ[name] for name in given.env if name in os.environ}
    stdin = None if given.interactive else subprocess.DEVNULL
    sys.exit(subprocess.call([given.entrypoint, *given.command], env=env, cwd=given.workdir, stdin=stdin))


def _srun(words):
    if words == ["--help"]:
        return print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH")
    if not any(word.startswith("--container-image=") for word in words):
        os.execv("/usr/bin/srun", ["srun", *words])
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("container-image", "container-mounts", "container-workdir"):
        parser.add_argument(f"--{flag}")
    for flag in ("container-mount-home", "no-container-entrypoint"):
        parser.add_argument(f"--{flag}", action="store_true")
    task = words.index("/bin/sh")
    given, rest = parser.parse_known_args(words[:task])
    _record(given)
    if given.container_image != IMAGE.replace("/", "#", 1):
        sys.exit(f"slurmstepd: error: pyxis: failed to import docker image: {given.container_image}")
    assert all(os.path.exists(mount.split(":")[0]) for mount in given.container_mounts.split(","))
    inside = [f"{name}={value}" for name, value in OF_THE_IMAGE.items()]
    os.execv("/usr/bin/srun", ["srun", *rest, "/usr/bin/env", *inside, *words[task:]])
