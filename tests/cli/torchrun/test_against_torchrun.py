"""The same command lines under the real torchrun and under rankrun, comparing what the workers see.

torchrun takes seconds to start, so each line packs many flags.
"""

import json
import re
import sys
from pathlib import Path

import pytest
from support.running import RANKRUN

pytestmark = pytest.mark.torch

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

WORKER = """
    import json, os, sys

    rank = os.environ["RANK"]
    seen = dict(os.environ, argv=sys.argv, name=__name__, path=sys.path[0])
    seen["unbuffered"] = sys.stdout.write_through
    seen["error folder"] = os.path.isdir(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]))
    with open(f"seen-{rank}.json", "w") as file:
        json.dump(seen, file)
    for stream in (sys.stdout, sys.stderr):
        for fruit in ("apple", "pear, ripe", "plum"):
            stream.write(f"<{rank} {stream.name} {fruit}>\\n")
"""

# Rank 0 hosts the store, gloo stays on the loopback, and the ranks share a hash seed.
OURS_ALONE = re.compile("RANKRUN_|PYTHONHASHSEED|GLOO_SOCKET_IFNAME|TORCHELASTIC_USE_AGENT_STORE|_$")
SIGNALS = "TORCHELASTIC_SIGNALS_TO_HANDLE"
CHOSEN = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


@pytest.fixture
def compare(cli):
    """Runs a command line, or one for each node, under both. `chosen` variables need only be there."""
    cli.write(WORKER, "worker.py")

    def observe(command, lines, env, chosen):
        for old in (*cli.folder.glob("seen-*"), *cli.folder.glob("logs")):
            old.rename(old.with_name(f"old-{old.name}"))
        nodes = [cli.start(*line.split(), command=command, env=env) for line in lines]
        results = [node.wait() for node in nodes]
        assert all(result.returncode == 0 for result in results), results
        workers = {}
        for file in cli.folder.glob("seen-*"):
            seen = json.loads(file.read_text())
            seen |= {name: bool(seen[name]) for name in chosen}
            seen["TORCHELASTIC_ERROR_FILE"] = seen["TORCHELASTIC_ERROR_FILE"].partition("/attempt_")[2]
            workers[file.name] = {name: value for name, value in seen.items() if not OURS_ALONE.match(name)}
        assert workers
        files = {
            str(Path(*path.relative_to(cli.folder).parts[2:])): sorted(path.read_text().splitlines())
            for path in cli.folder.glob("logs/*/attempt_*/**/*.*")
        }
        printed = {
            name: sorted(
                line for result in results for line in getattr(result, name).splitlines() if " <std" in line
            )
            for name in ("stdout", "stderr")
        }
        return {"workers": workers, "files": files, **printed}

    def both(*lines, env=None, chosen=CHOSEN, theirs=TORCHRUN, ours=RANKRUN):
        expected = observe(theirs, lines, env, chosen)
        found = observe(ours, lines, env, chosen)
        for name, seen in found["workers"].items():
            if SIGNALS not in expected["workers"].get(name, ()):  # an older torchrun
                del seen[SIGNALS]
        for part in expected:
            assert found[part] == expected[part], part
        return found

    return both


@pytest.mark.torch_from((2, 13), "an older torchrun lacks some of these flags")
def test_tee_redirects_filters_and_role(compare, port):
    found = compare(
        f"--nproc_per_node=3 --master-addr 127.0.0.1 --master_port {port} --rdzv-id job7 --role trainer "
        "--log_dir logs --redirect=0:2,2:1 -t 0:1,1:3,2:2 --local-ranks-filter 0,1 --max_restarts 2 "
        "--duplicate-stdout-filters apple,plum --duplicate_stderr_filters r,, --monitor-interval 0.05 "
        "--signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 3 --start-method fork --logs-specs default "
        "--event-log-handler null worker.py --tee -m a${local_rank}b ${rank} --role=x",
        chosen=(),
    )
    assert found["files"]["attempt_0/filtered_stderr.log"] == ["[trainer1]:<1 <stderr> pear, ripe>"]
    assert found["workers"]["seen-2.json"]["argv"][1:] == ["--tee", "-m", "a2b", "${rank}", "--role=x"]


@pytest.mark.torch_from((2, 13), "an older torchrun lacks --virtual-local-rank")
def test_variables_for_defaults_and_prefix(compare):
    env = {
        "PET_NPROC_PER_NODE": "2",
        "PET_MODULE": "1",
        "PET_STANDALONE": "1",
        "PET_NO_PYTHON": "0",
        "PET_VIRTUAL_LOCAL_RANK": "1",
        "PET_TEE": "3",
        "PET_ROLE": "loser",
        "PET_LOG_DIR": "logs",
        "PET_NUMA_BINDING": "node",
        "CUDA_VISIBLE_DEVICES": "5, 3,1",
        "OMP_NUM_THREADS": "2",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}/$local_rank/${other}| ",
    }
    found = compare("--role winner worker ${local_rank}", env=env)
    second = found["workers"]["seen-1.json"]
    assert (second["LOCAL_RANK"], second["CUDA_VISIBLE_DEVICES"], second["argv"][1]) == ("0", "3", "1")
    assert "winner/1/1/${other}| <1 <stdout> plum>" in found["stdout"]


def test_another_interpreter_and_no_logs(compare, cli, port):
    wrapper = cli.folder / cli.write(f'#!/bin/sh\nexport WORDS="$*"\nexec {sys.executable} "$@"\n', "wrap")
    wrapper.chmod(0o755)
    found = compare(
        f"--rdzv-endpoint 127.0.0.1:{port} --rdzv_id solo --log-dir /dev/null -r 1 --tee=2 -m worker x",
        env={"PYTHON_EXEC": str(wrapper), "PYTHONUNBUFFERED": "1", "RANKRUN_AGENT": ""},
        chosen=(),
    )
    assert found["workers"]["seen-0.json"]["WORDS"] == "-u -m worker x"


def test_launch_hands_over_the_local_rank(compare, port):
    found = compare(
        f"--nproc_per_node 2 --master_port {port} worker.py -- --lr 3",
        theirs=[sys.executable, "-m", "torch.distributed.launch"],
        ours=[sys.executable, "-m", "rankrun.compat.launch"],
    )
    assert found["workers"]["seen-1.json"]["argv"] == ["worker.py", "--local-rank=1", "--lr", "3"]


@pytest.mark.slow
def test_two_static_nodes_of_different_sizes(compare, port):
    line = (
        f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --rdzv-id pair --rdzv-conf timeout=90 -t 1"
    )
    found = compare(
        f"{line} --node-rank 1 --nproc-per-node 2 worker.py", f"{line} --node_rank=0 worker.py", chosen=()
    )
    assert found["workers"]["seen-2.json"]["GROUP_RANK"] == "1"


def test_two_nodes_by_c10d(compare, port):
    line = (
        f"--nnodes 2:2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id c "
        "--rdzv-conf join_timeout=90,read_timeout=90 --local-addr 127.0.0.1 worker.py"
    )
    assert len(compare(line, line, chosen=["MASTER_PORT"])["workers"]) == 4


@pytest.mark.slow
def test_the_error_file_of_record(cli):
    cli.write("""
        import os, sys
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            raise KeyError("no such batch")

        main()
    """)
    found = []
    for name, command in (("theirs", TORCHRUN), ("ours", RANKRUN)):
        own = cli.folder / f"{name}.json"
        words = ("--log-dir", name, "-r", 2, "script.py")
        assert cli.run(*words, command=command, env={"TORCHELASTIC_ERROR_FILE": str(own)}).returncode == 1
        [folder] = cli.folder.glob(f"{name}/*/attempt_0/0")
        assert "KeyError: 'no such batch'" in (folder / "stderr.log").read_text()
        files = [json.loads(file.read_text()) for file in (folder / "error.json", own)]
        assert all(file["message"]["extraInfo"].pop("timestamp").isdecimal() for file in files)
        found.append(files)
    assert found[0] == found[1]
    assert found[1][1]["message"]["errorCode"] == 1


def test_no_flag_of_torchrun_is_unknown():
    import torch
    from torch.distributed.run import get_args_parser

    from rankrun._cli.parser import split

    actions = [action for action in get_args_parser()._actions if action.option_strings]
    actions = [action for action in actions if action.dest != "print_completion"]  # it runs no job
    assert len(actions) > (30 if torch.__version__ >= "2.13" else 20)
    values = {"signals_to_handle": "SIGINT", "logs_specs": "default", "event_log_handler": "null"}
    for action in actions:
        value = [] if action.nargs == 0 else [values.get(action.dest, next(iter(action.choices or "1")))]
        for spelling in action.option_strings:
            given, rest = split([spelling, *value, "x.py"])
            assert (list(given), rest) == ([action.dest], ["x.py"])
