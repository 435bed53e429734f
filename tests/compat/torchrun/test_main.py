"""rankrun.compat.torchrun and rankrun.compat.launch, as functions and as commands."""

import os
import signal
import sys

import pytest

import rankrun
from rankrun.compat import launch, torchrun

SECOND_FAILS = "import os, time; assert os.environ['RANK'] == '0', 'bad batch'; time.sleep(100)"


@pytest.fixture(autouse=True)
def _in_folder(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)


def test_main_returns_and_leaves_the_caller_as_it_was(cli, capfd):
    script = cli.folder / cli.write("import sys; print(sys.argv[1:])")
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    assert torchrun.main(["--nproc_per_node=2", script, "a"]) is None
    assert launch.main(["--use_env", str(script), "b"]) is None
    assert launch.main([str(script), "c"]) is None
    assert capfd.readouterr().out == "['a']\n['a']\n['b']\n['--local-rank=0', 'c']\n"
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.torch
def test_a_failure_is_torchs_own_error_and_names_the_true_cause(cli):
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with pytest.raises(ChildFailedError, match=r"script\.py FAILED") as caught:
        torchrun.main(["--nproc-per-node=2", cli.write(SECOND_FAILS)])
    rank, failure = caught.value.get_first_failure()
    assert (list(caught.value.failures), rank, failure.local_rank, failure.exitcode) == ([1], 1, 1, 1)
    assert "AssertionError: bad batch" in str(caught.value)
    assert caught.value.__cause__.report.causes[0].ranks == [1]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("content", "message"), [('{"message": "mine", "timestamp": 4}', "mine"), ("{broken", "SIGKILL")]
)
def test_the_failure_carries_the_ranks_error_file(content, message):
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with pytest.raises(ChildFailedError) as caught:
        torchrun.main(
            ["--no-python", "sh", "-c", 'echo "$0" > $TORCHELASTIC_ERROR_FILE; kill -9 $$', content]
        )
    failure = caught.value.failures[0]
    assert failure.signal_name() == "SIGKILL"
    assert message in failure.message


@pytest.mark.torch
def test_a_signal_is_torchs_own_exception():
    from torch.distributed.elastic.multiprocessing import SignalException

    with pytest.raises(SignalException) as caught:
        torchrun.main(["--no-python", "sh", "-c", f"kill -TERM {os.getpid()}; exec sleep 100"])
    assert caught.value.sigval == signal.SIGTERM


def test_without_torch_the_error_is_rankruns(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(rankrun.JobFailed) as caught:
        torchrun.main(["--no-python", "sh", "-c", "exit 3"])
    assert caught.value.report.exit_code == 3


def test_bad_words_exit_and_bad_values_raise(capsys):
    for words in ([], ["--nonsense", "x.py"]):
        with pytest.raises(SystemExit) as caught:
            torchrun.main(words)
        assert caught.value.code == 2
    with pytest.raises(ValueError, match="--no-python"):
        torchrun.main(["-m", "--no-python", "x"])
    with pytest.raises(ValueError, match="'unknown'"):
        torchrun.main(["--nproc-per-node=unknown", "x"])
    with pytest.raises(ValueError, match="--use-env"):
        launch.main(["--no-python", "true"])
    torchrun.main(["--help"])
    assert "--rdzv-endpoint" in capsys.readouterr().out


@pytest.mark.parametrize(("words", "status"), [("--no-python true", 0), ("-c exit(9)", 1), ("missing.py", 2)])
def test_the_module_exits_as_torchrun_does_with_no_traceback(cli, words, status):
    result = cli.python("-m", "rankrun.compat.torchrun", *words.split())
    assert result.returncode == status
    assert "Traceback" not in result.stderr


def test_the_module_stays_on_this_node_of_an_allocation(cli):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "1(x2)"}
    words = ("--dry-run", "--nproc-per-node", 2, "--no-python", "true")
    assert cli.run(*words, env=job).ok().stdout.startswith("via:   slurm")
    assert cli.python("-m", "rankrun.compat.torchrun", *words, env=job).ok().stdout.startswith("via:   local")
