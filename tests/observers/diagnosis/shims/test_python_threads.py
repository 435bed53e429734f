"""What Python shows of one thread to another."""

import os
import queue
import sys
import threading
from concurrent.futures import Future

import pytest
from support.waiting import until

from rankrun._observers.diagnosis.shims import python_threads
from rankrun._rank import threads


def test_the_main_thread_advances_only_when_it_runs_python_code(cli):
    script = cli.write("""
        import os, threading, time
        from rankrun._observers.diagnosis.shims.python_threads import main_has_advanced
        from rankrun._rank import threads

        def await_read(pipe):
            while (main := threads.main()).state != threads.ASLEEP or main.argument != pipe[0]:
                time.sleep(0.001)

        def watch():
            await_read(first)
            main_has_advanced()
            print(main_has_advanced())
            os.write(first[1], b".")
            await_read(second)
            print(main_has_advanced())
            os.write(second[1], b".")

        first, second = os.pipe(), os.pipe()
        threading.Thread(target=watch).start()
        os.read(first[0], 1)
        os.read(second[0], 1)
    """)
    assert cli.python(script).ok().stdout.split() == ["False", "True"]


def waits():
    """For each kind of wait: the call that waits, the call that ends it, and whether it is a join."""
    event, future, tasks = threading.Event(), Future(), queue.Queue()
    tasks.put(None)
    other = threading.Thread(target=event.wait)
    return {
        "thread": (lambda: other.start() or other.join(), event.set, True),
        "future": (future.result, lambda: future.set_result(None), True),
        "queue": (tasks.join, tasks.task_done, True),
        "event": (event.wait, event.set, False),
    }


@pytest.mark.parametrize("kind", list(waits()))
def test_a_waiting_thread_has_its_id_its_name_and_its_kind_of_wait(kind):
    wait, end, is_join = waits()[kind]
    thread = threading.Thread(target=wait, name="waiter")

    def is_told_right():
        frame = sys._current_frames()[thread.ident]
        parked = threads.thread(thread.native_id).state == threads.PARKED
        return parked and frame.f_globals is vars(threading) and python_threads.is_joining(frame) == is_join

    thread.start()
    try:
        until(is_told_right, seconds=20)
        ids = python_threads.native_ids(threading.main_thread().ident)
    finally:
        end()
        thread.join()
    assert ids[thread.ident] == (thread.native_id, "waiter")
    assert ids[threading.main_thread().ident] == (os.getpid(), "MainThread")


def test_pythons_exit_is_a_join(cli):
    script = cli.write("""
        import sys, threading, time
        from rankrun._observers.diagnosis.shims.python_threads import is_joining
        from rankrun._rank import threads

        def watch():
            ended.wait()
            while threads.main().state != threads.PARKED:
                time.sleep(0.001)
            print(is_joining(sys._current_frames()[threading.main_thread().ident]))

        ended = threading.Event()
        threading.Thread(target=watch).start()
        ended.set()
    """)
    assert cli.python(script).ok().stdout == "True\n"


def test_the_method_that_a_frame_is_calling():
    class Request:
        def wait(self, *_):
            return python_threads.method_called(sys._getframe(1))

    request = Request()
    wait = request.wait
    names = [request.wait(), request.wait(1), wait()]
    assert names == ["wait", None, None]
