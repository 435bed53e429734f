"""A queue's job is cancelled at whatever point its script is, under --via queue and ESPnet's launcher."""

import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support.waiting import until

from rankrun._agent import job_scripts, tree
from rankrun._transport import launcher_process
from rankrun._wire.loop import Loop

pytestmark = pytest.mark.slow

# A stand-in for Kaldi's slurm.pl. As there, the handler does nothing until the job has an id, and `system`
# runs the scheduler's commands. Those go on only after the script has had a signal.
SLURM_PL = r"""
    my $id;
    $SIG{INT} = $SIG{TERM} = sub { if ($id) { system "sh", "slow", "cancelled"; exit 2 } };
    if ($ENV{POINT} eq "before") { open my $file, ">", "reached"; sleep 600 }
    system("sh", "slow", "submitted") == 0 or exit 1;
    $id = 7;
    open my $file, ">", "reached";
    sleep 600 while 1;
"""
SLOW = """
    [ $POINT = submitting ] && touch reached
    echo $1 > job.new
    [ $1 = submitted ] && mv job.new job
    sleep 1.2  # longer than the pauses between signals
    [ $1 = submitted ] || mv job.new job
"""
DOORS = {
    "queue": ["-m", "rankrun", "--via=queue", "--local-addr=127.0.0.1", "--no-python"],
    "espnet": ["-m", "rankrun.compat.espnet"],
}


@pytest.mark.parametrize(
    ("door", "command", "point", "number"),
    [
        ("queue", "perl slurm.pl", "before", signal.SIGINT),
        ("queue", "sh wrapper", "submitting", signal.SIGTERM),
        ("espnet", "perl slurm.pl", "before", signal.SIGINT),
        ("espnet", "perl slurm.pl", "submitting", signal.SIGINT),
        ("espnet", "sh wrapper", "before", signal.SIGKILL),
    ],
)
def test_the_job_is_cancelled(cli, tmp_path, door, command, point, number):
    cli.write(SLURM_PL, "slurm.pl")
    cli.write(SLOW, "slow")
    cli.write('perl slurm.pl "$@"; exit', "wrapper")
    started = cli.start(
        *DOORS[door], "--cmd", command, "true", command=[sys.executable], env={"POINT": point}
    )
    until((tmp_path / "reached").exists)
    started.signal(number)
    assert started.wait().returncode == (-number if number == signal.SIGKILL else 128 + number)
    job = tmp_path / "job"
    until(lambda: job.exists() and job.read_text() == "cancelled\n", "the job to be cancelled", 20)


def test_a_script_that_never_cancels_is_named(monkeypatch, capsys):
    monkeypatch.setattr(launcher_process, "_TIME_TO_CANCEL", 0.2)
    code = '$| = 1; $SIG{TERM} = sub {}; print "up"; sleep 600 while 1'
    with closing(Loop()) as loop:
        script = launcher_process.LauncherProcess(loop, ["perl", "-e", code, "0.log"], script_log="0.log")
        until(script.last_words)
        launcher_process.end_all([script], 0, signal.SIGTERM)
    assert script.status == -signal.SIGKILL
    assert "command for 0.log has not ended 0.2 s after" in capsys.readouterr().err


def test_a_job_that_the_script_runs_here_gets_one_signal(cli, tmp_path):
    trainer = """
        import signal, time
        got = []
        signal.signal(signal.SIGINT, lambda number, _: got.append(number))
        signal.signal(signal.SIGTERM, lambda number, _: got.append(number))
        print("up", flush=True)
        while not got:
            time.sleep(0.05)
        time.sleep(1.2)
        open("got", "w").write(str(got))
    """
    cli.write("splice @ARGV, 0, 3; fork ? wait : exec @ARGV", "run.pl")
    words = [*DOORS["espnet"], "--cmd", "perl run.pl", sys.executable, cli.write(trainer)]
    started = cli.start(*words, command=[sys.executable]).wait_for("up")
    started.signal(signal.SIGINT)
    assert started.wait().returncode == 130
    assert (tmp_path / "got").read_text() == "[2]"


def test_a_shell_that_awaits_its_job_gets_to_its_trap(monkeypatch):
    monkeypatch.setattr(job_scripts, "_ERRAND_TIME", 0.2)
    words = ["sh", "-c", "trap 'exit 2' TERM; echo; sleep 600", "sh", "run.log"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as script:
        script.stdout.readline()
        until(lambda: tree.descendants(root=script.pid))
        cancellation = job_scripts.Cancellation(
            {script.pid: "run.log"}, signal.SIGTERM, lambda pid: tree.send(-pid, signal.SIGTERM)
        )
        until(lambda: not cancellation.press())
        assert script.wait(60) == 2
