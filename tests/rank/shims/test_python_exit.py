"""Each step of Python's exit can be taken early, and is then not taken again."""


def printed(cli, source):
    cli.write("from rankrun._rank.shims.python_exit import *", "shim.py")
    result = cli.python(cli.write(source)).ok()
    assert result.stderr == ""
    return result.stdout.split()


def test_joining_ends_pools_and_waits_for_threads_but_not_for_daemons(cli):
    source = """
        import shim, threading
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor()
        pool.submit(int)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
        shim.join_threads()
        print("joined", threading.active_count())
    """
    assert printed(cli, source) == ["thread", "joined", "2"]


def test_exit_handlers_run_once(cli):
    source = """
        import atexit, shim

        atexit.register(print, "handler")
        shim.run_exit_handlers()
        print("after")
    """
    assert printed(cli, source) == ["handler", "after"]


def test_a_finalizer_runs_once(cli):
    source = """
        import shim

        class Saver:
            def __del__(self):
                print("saved")

        saver = Saver()
        shim.call_finalizer(saver)
        print("after")
        del saver
    """
    assert printed(cli, source) == ["saved", "after"]


def test_the_last_steps_follow_the_modules_and_what_is_held_is_never_freed(cli):
    source = """
        import functools, gc, os, shim

        class Noisy:
            def __init__(self, word):
                self.say = functools.partial(os.write, 1, word)

            def __del__(self):
                self.say()

        freed, held = Noisy(b"freed "), Noisy(b"held ")
        shim.never_free([held, __import__("__main__")])
        shim.call_last(gc.collect, functools.partial(os.write, 1, b"last "))
    """
    assert printed(cli, source) == ["freed", "last"]


def test_a_silenced_thread_prints_no_error(cli):
    source = """
        import shim, threading

        shim.silence_daemon_threads()
        thread = threading.Thread(target=lambda: print("failing") or 1 / 0, daemon=True)
        thread.start()
        thread.join()
    """
    assert printed(cli, source) == ["failing"]


def test_a_step_runs_when_threads_are_halted_and_modules_are_whole(cli):
    source = """
        import os, shim, sys

        shim.call_before_modules_go(lambda: print(sys.is_finalizing(), sys.modules["os"].sep))
    """
    assert printed(cli, source) == ["True", "/"]


def test_a_native_cleanup_is_noticed(cli):
    source = """
        import ctypes, shim

        print(shim.has_native_cleanup(), shim.has_native_cleanup())  # the first call registers some
    """
    assert printed(cli, source) == ["False", "True"]


def test_what_is_left_out_of_a_freeze_is_listed_and_can_be_freed(cli):
    source = """
        import gc, shim, weakref

        class Item:
            pass

        frozen, left = Item(), Item()
        left.cycle, watch = left, weakref.ref(left)
        shim.freeze_all_but([left])
        print([item is left for item in gc.get_objects() if type(item) is Item])
        del left.cycle, left
        print(watch())
    """
    assert printed(cli, source) == ["[True]", "None"]
