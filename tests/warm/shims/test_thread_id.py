"""Python still leaves the main thread's native id stale after a fork."""

import sys


def test_the_id_is_stale_until_it_is_renewed(cli):
    script = cli.write("""
        import os, threading
        from rankrun._warm.shims import thread_id

        if os.fork() == 0:
            print(threading.main_thread().native_id == os.getpid())
            thread_id.renew()
            print(threading.main_thread().native_id == os.getpid())
        else:
            os.wait()
    """)
    before, after = cli.python(script).ok().stdout.split()
    assert after == "True"
    assert before == "False" or sys.version_info >= (3, 13)  # a mend there would not let the shim go
