"""How long a copy of the project stays reserved."""

import subprocess
import time

from rankrun._records import holds, registry


def test_a_hold_lasts_as_long_as_its_process(tmp_path):
    assert not holds.is_held(tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        entry = registry.entry_for("a", "job", "", process.pid)
        holds.hold(tmp_path, entry)
        assert holds.is_held(tmp_path)
    assert not holds.is_held(tmp_path)
    holds.hold(tmp_path, entry._replace(host="another"))
    assert holds.is_held(tmp_path)
    holds.release(tmp_path, "a")
    assert not holds.is_held(tmp_path)


def test_a_queued_job_holds_until_its_scheduler_says_that_it_is_over(tmp_path):
    def held(script):
        holds.hold(tmp_path, registry.entry_for("7", "slurm", "", None)._replace(check=["sh", "-c", script]))
        return holds.is_held(tmp_path)

    assert held("echo PENDING") and held("echo 'Unable to contact slurm controller' >&2; exit 1")
    assert not held("true") and not held("echo 'error: Invalid job id specified' >&2; exit 1")


def test_a_handover_that_nobody_takes_up_runs_out(tmp_path):
    entry = registry.entry_for("a", "job", "", None)
    holds.hold(tmp_path, entry)
    assert holds.is_held(tmp_path)
    holds.hold(tmp_path, entry._replace(started=time.time() - 3600))
    assert not holds.is_held(tmp_path)
