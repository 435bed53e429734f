"""Reading /proc, for processes that have odd names or are gone."""

import os
import shutil
import subprocess

from support.waiting import until

from rankrun._base import proc


def test_a_name_with_spaces_and_brackets_shifts_no_field(tmp_path):
    program = tmp_path / "a) (b c"
    program.symlink_to(shutil.which("cat"))
    with subprocess.Popen(["cat"], executable=program, stdin=subprocess.PIPE) as child:
        until(lambda: proc.stat_fields(child.pid)[2] == b"a) (b c", "the kernel to show its name")
        fields = proc.stat_fields(child.pid)
    assert (int(fields[1]), int(fields[4])) == (child.pid, os.getpid())


def test_a_process_that_has_ended_gives_empty_answers():
    with subprocess.Popen(["true"]) as child:
        pass
    assert proc.stat_fields(child.pid) == proc.threads(child.pid) == proc.libraries(child.pid) == []
