"""Who a thread is found to wait for, among real threads and children."""

import multiprocessing
import subprocess
import sys
import threading
import time

import pytest
from support.waiting import until

from rankrun._rank.shims import python_workers
from rankrun._rank.stack import outwards


def awaited_by(wait, release):
    """Runs `wait` in a thread, and lists whom that is found to wait for."""

    def look():
        stack = list(outwards(sys._current_frames()[waiter.ident]))
        return [one for one in python_workers.everyone(python_workers.awaited_in(stack)) if one.is_awaited]

    waiter = threading.Thread(target=wait)
    waiter.start()
    try:
        return until(look, "a wait", 20)
    finally:
        release()
        waiter.join()


def test_a_joined_thread_has_its_name_and_its_native_target():
    lock = threading.Lock()
    lock.acquire()
    thread = threading.Thread(target=lock.acquire, name="saver")
    thread.start()
    [found] = awaited_by(thread.join, lock.release)
    assert (found.name, found.thread, found.native_target) == ("saver", thread.ident, "lock.acquire")


@pytest.mark.filterwarnings("ignore:This process")
def test_a_joined_process_has_its_name_and_holds_up_the_exit():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), name="uploader")
    child.start()
    holds = python_workers.may_linger()
    [found] = awaited_by(child.join, child.kill)
    assert holds and (found.name, found.pid) == ("uploader", child.pid)
    child.close()


def test_a_subprocess_has_its_pid():
    with subprocess.Popen(["sleep", "600"]) as child:
        assert [one.pid for one in awaited_by(child.wait, child.kill)] == [child.pid]
