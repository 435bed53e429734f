"""ESPnet's launcher on one machine. `--host localhost` takes the path of ssh, without the login."""

import json
import os
import random
import re
import signal
import sys

import pytest
from support.waiting import alive, until

from rankrun.compat import espnet

ESPNET = [sys.executable, "-m", "rankrun.compat.espnet"]
TRAINER = ["--", sys.executable, "trainer.py"]
SHELLS_OWN = ["_", "PWD", "OLDPWD", "SHLVL", "LC_CTYPE"]
AWKWARD = ["a b", "$HOME", "${local_rank}", "", 'it\'s "x"', "*", "--log"]


@pytest.fixture(autouse=True)
def in_folder(programs, tmp_path, monkeypatch):
    programs("trainer.py")
    monkeypatch.chdir(tmp_path)


def seen(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("seen-*"))]


def test_the_parser_has_the_originals_defaults():
    defaults = {"cmd": "utils/run.pl", "log": "run.log", "max_num_log_files": 1000, "ngpu": 1, "num_nodes": 1}
    defaults |= {"host": None, "envfile": "path.sh", "multiprocessing_distributed": True, "debug": False}
    defaults |= {"master_port": None, "master_addr": None, "init_file_prefix": ".dist_init_"}
    assert vars(espnet.get_parser().parse_args(["train"])) == {**defaults, "args": ["train"]}


@pytest.mark.parametrize(
    ("words", "debug", "args"),
    [
        ("--debug train x", True, ["train", "x"]),
        ("--debug -- true", True, ["true"]),
        ("--debug true -- train", True, ["train"]),
        ("--debug false train", False, ["train"]),
        ("-- train --debug x", False, ["train", "--debug", "x"]),
    ],
)
def test_debug_may_have_a_value(words, debug, args):
    flags = espnet.get_parser().parse_args(words.split())
    assert (flags.debug, flags.args) == (debug, args)


def test_debug_splits_the_first_word(tmp_path):
    espnet.main(["--debug", "--", f"{sys.executable} trainer.py end", "a b"])
    assert seen(tmp_path)[0]["words"][:2] == ["end", "a b"]


def test_without_run_pl_it_runs_here_and_writes_its_log(tmp_path):
    espnet.main(["--log", tmp_path / "exp/train.log", "--ngpu", "2", *TRAINER, "end", *AWKWARD])
    [child] = seen(tmp_path)
    assert child["words"] == ["end", *AWKWARD, "--ngpu", "2", "--multiprocessing_distributed", "True"]
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} & {*child["env"]}
    assert re.fullmatch(
        r"# \S+ trainer.py end .* True\n# Started at .+\n#\ntrainer 0 of 1 is up\n"
        r"# Accounting: time=\d+ threads=1\n# Ended \(code 0\) at .+, elapsed time \d+ seconds\n",
        (tmp_path / "exp/train.log").read_text(),
    )


def test_the_callers_own_rank_variables_reach_the_trainer(tmp_path, monkeypatch):
    given = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "1234"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    espnet.main([*TRAINER, "end"])
    assert given.items() <= seen(tmp_path)[0]["env"].items()


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (["sh", "-c", "exit 3"], "3"),
        (["sh", "-c", "kill -9 $$"], "0; signal 9"),
        (["no-such-trainer"], "127"),
    ],
)
def test_the_log_says_how_it_ended(tmp_path, command, ending):
    with pytest.raises(RuntimeError):
        espnet.main(["--", *command])
    assert (tmp_path / "run.log").read_text().splitlines()[-1].startswith(f"# Ended (code {ending}) at ")


def test_a_failure_shows_the_last_1000_lines(cli):
    done = cli.run("--", "sh", "-c", r"seq -f 'line %0100g' 3000; printf '\377'; exit 3", command=ESPNET)
    assert done.returncode == 1
    shown = re.findall(r"^line (\d+)", done.stderr, re.MULTILINE)
    assert list(map(int, shown)) == list(range(2004, 3001))  # and three lines after them
    assert "The last 1000 lines of run.log" in done.stderr
    assert "exited with code 3" in done.stderr
    assert "Traceback" not in done.stderr


def test_one_node_goes_through_the_job_script(kaldi, tmp_path):
    espnet.main(
        ["--cmd", "utils/run.pl --mem '4 G'", "--multiprocessing_distributed", "false", *TRAINER, "end"]
    )
    appended = ["end", "--ngpu", "1", "--multiprocessing_distributed", "False"]
    words = json.loads((tmp_path / "script-words.json").read_text())
    assert words == ["--mem", "4 G", "--gpu", "1", "run.log", *TRAINER[1:], *appended]
    [child] = seen(tmp_path)
    assert child["words"] == appended
    # A queue may export the script's variables to other nodes.
    assert {*child["env"]} - {*os.environ} <= {
        *SHELLS_OWN,
        "PYTHONHASHSEED",
        "PYTHONUNBUFFERED",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    }


@pytest.mark.parametrize("mode", ["here", "script", "host"])
def test_a_dash_logs_to_standard_output(request, cli, tmp_path, mode):
    if mode == "script":
        request.getfixturevalue("kaldi")
    host = ["--host", "localhost"] if mode == "host" else []
    done = cli.run("--log", "-", *host, *TRAINER, "end", command=ESPNET).ok()
    assert "trainer 0 of 1 is up" in done.stdout
    left = {file.name for file in tmp_path.iterdir()}
    assert left <= {"trainer.py", "seen-0.json", "utils", "script-words.json"}


@pytest.mark.parametrize("seed", range(8))
def test_logs_rotate_within_their_limit(tmp_path, seed):
    chance = random.Random(seed)
    limit, present = chance.randint(1, 5), chance.sample(range(7), 4)

    def path(index):
        return tmp_path / (f"a+b.{index}.log" if index else "a+b.log")

    for index in present:
        path(index).write_text(str(index))
    espnet.main(["--log", "a+b.log", "--max_num_log_files", str(limit), "true"])
    expected = {index + (index < limit): str(index) for index in present if index != limit - 1}
    assert {index: path(index).read_text() for index in range(1, 9) if path(index).exists()} == expected
    assert path(0).read_text().startswith("# true")


def test_hosts_get_ranks_in_the_order_named(tmp_path):
    (tmp_path / "path.sh").write_text("export FROM_PATH_SH=yes")
    espnet.main(
        ["--host", "localhost:3:1,localhost", "--init_file_prefix", "new/i_", *TRAINER, "end", *AWKWARD]
    )
    children = seen(tmp_path)
    method = children[0]["words"][-1]
    assert re.fullmatch(rf"file://{tmp_path}/new/i_[0-9a-f-]{{36}}", method)
    assert [child["words"] for child in children] == [
        [
            *[
                "end",
                *AWKWARD,
                "--ngpu",
                "1",
                "--multiprocessing_distributed",
                "false",
                "--local_rank",
                device,
            ],
            *["--dist_rank", str(rank), "--dist_world_size", "3", "--dist_init_method", method],
        ]
        for rank, device in enumerate("310")
    ]
    assert {child["env"]["FROM_PATH_SH"] for child in children} == {"yes"}
    assert list((tmp_path / "new").iterdir()) == []
    lines = sorted((tmp_path / "run.log").read_text().splitlines())
    assert lines == [f"[rank {rank}] trainer {rank} of 3 is up" for rank in range(3)]


@pytest.mark.parametrize(
    ("flags", "meeting"),
    [
        ("--master_port 29533", "--dist_master_port 29533 --dist_master_addr localhost"),
        (
            "--master_port 29533 --master_addr 127.0.0.1",
            "--dist_master_port 29533 --dist_master_addr 127.0.0.1",
        ),
        ("--master_addr 127.0.0.1", r"--dist_master_port \d+ --dist_master_addr 127.0.0.1"),
    ],
)
def test_a_master_replaces_the_init_file(tmp_path, flags, meeting):
    (tmp_path / "path.sh").write_text("exit 7")
    espnet.main(["--host", "localhost", "--ngpu", "0", "--envfile", "none", *flags.split(), *TRAINER, "end"])
    place = "--ngpu 0 --multiprocessing_distributed false --local_rank none --dist_rank 0 --dist_world_size 1"
    assert re.fullmatch(f"end {place} {meeting} --dist_backend gloo", " ".join(seen(tmp_path)[0]["words"]))


def test_a_log_that_cannot_be_written_is_a_failure():
    with pytest.raises(RuntimeError, match=r"could not write /dev/full \(No space"):
        espnet.main(["--log", "/dev/full", *TRAINER, "end"])


def test_one_failure_stops_the_rest_and_names_its_command(tmp_path):
    with pytest.raises(
        RuntimeError, match=r"(?s)\[rank 1\] the loss is nan.*Rank 1's command.* --dist_rank 1 "
    ):
        espnet.main(["--host", "localhost:0:1:2", *TRAINER, "fail"])
    assert not any(alive(child["pid"]) for child in seen(tmp_path))
    assert not list(tmp_path.glob(".dist_init_*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job_and_removes_the_init_file(cli, tmp_path, number):
    started = cli.start("--host", "localhost:0:1", *TRAINER, "wait", command=ESPNET)
    until(lambda: len(seen(tmp_path)) == 2)
    started.signal(number)
    assert started.wait().returncode == 128 + number
    assert not any(alive(child["pid"]) for child in seen(tmp_path))
    assert not list(tmp_path.glob(".dist_init_*"))


@pytest.mark.parametrize(
    ("flags", "error", "named"),
    [
        (["--host", "a:0,b:x"], ValueError, "'x' is not a device id"),
        (["--host", "a:0,,b"], ValueError, "the item ''"),
        (["--host", "a:"], ValueError, "the item 'a:'"),
        (["--host=-oProxyCommand=x"], ValueError, "is not a host name"),
        (["--host", "a b"], ValueError, "'a b' is not the name of one host"),
        (["--cmd", "run.pl 'x"], ValueError, "Check its quotes"),
        (["--cmd", " "], ValueError, "--cmd is empty"),
        (["--cmd", "nowhere/slurm.pl"], RuntimeError, "'nowhere/slurm.pl' is not found"),
        (["--num_nodes", "2"], RuntimeError, "run.pl cannot start a job on 2 nodes"),
        (["--num_nodes", "2", "--cmd", "ssh.pl"], RuntimeError, "--host"),
        (["--host", "localhost", "--init_file_prefix", "run.log/x"], ValueError, "--init_file_prefix"),
    ],
)
def test_a_bad_request_is_named_before_the_log_rotates(tmp_path, flags, error, named):
    (tmp_path / "run.log").write_text("earlier")
    with pytest.raises(error, match=re.escape(named)):
        espnet.main([*flags, *TRAINER, "end"])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["run.log", "trainer.py"]
    assert (tmp_path / "run.log").read_text() == "earlier"


@pytest.mark.parametrize("flags", ["--host a:x", "--ngpu -1", "--log .", "--host a --num_nodes 2"])
def test_the_command_refuses_with_status_2(cli, flags):
    done = cli.run(*flags.split(), "true", command=ESPNET)
    assert done.returncode == 2
    assert flags.split()[0] in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
