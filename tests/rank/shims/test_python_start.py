"""What Python notes at its start, and how it warns of a fork."""

import sys

import pytest


def test_only_a_reopened_stdin_knows_that_it_cannot_seek(cli):
    script = cli.write("""
        import os, sys
        from rankrun._rank.shims.python_start import reopen_stdin

        assert sys.stdin.seekable()
        ours, theirs = os.pipe()
        os.write(theirs, b"line\\r\\n")
        os.dup2(ours, 0)
        assert sys.stdin.seekable(), "Python no longer remembers, so the shim can go"
        plain = repr(sys.stdin)
        reopen_stdin()
        assert not sys.stdin.seekable() and sys.stdin is sys.__stdin__ and repr(sys.stdin) == plain
        assert sys.stdin.readline() == "line\\r\\n"
    """)
    cli.python(script).ok()


def test_a_spawned_process_is_told_the_renewed_folder(cli):
    script = cli.write("""
        import os
        from multiprocessing.spawn import get_preparation_data
        from rankrun._rank.shims.python_start import renew_original_dir

        first = os.getcwd()
        os.chdir("/")
        assert get_preparation_data("")["orig_dir"] == first
        renew_original_dir()
        assert get_preparation_data("")["orig_dir"] == "/"
    """)
    cli.python(script).ok()


@pytest.mark.parametrize(
    ("threads", "excused", "warns"), [(1, False, True), (1, True, False), (2, True, True)]
)
def test_the_fork_warning_is_excused_for_one_thread_only(cli, threads, excused, warns):
    script = cli.write(f"""
        import os, threading
        from rankrun._rank.shims.python_start import excuse_one_thread

        for _ in range({threads}):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        if {excused}:
            excuse_one_thread()
        os.waitpid(os.fork() or os._exit(0), 0)
    """)
    assert bool(cli.python(script).ok().stderr) == (warns and sys.version_info >= (3, 12))
