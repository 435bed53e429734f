"""The leak check must see what rankrun could miss, and nothing of anybody else's."""

import os
import subprocess

import pytest

from support import leaks
from support.waiting import alive, until

_DETACH = ["/bin/sh", "-c", "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!"]


@pytest.mark.parametrize("sign", ["environment", "folder"])
def test_it_finds_a_detached_process_by_either_sign(no_leaks, tmp_path, monkeypatch, sign):
    monkeypatch.setattr(leaks, "PROMISED_SECONDS", 0)
    options = {"cwd": "/"} if sign == "environment" else {"cwd": tmp_path, "env": {}}
    pid = int(subprocess.check_output(_DETACH, **options))
    until(lambda: [process.name() for process in no_leaks.processes()] == ["sleep"])
    assert no_leaks.end_leaked_processes() == [f"process {pid}: sleep 600"]
    until(lambda: not alive(pid))


def test_it_ignores_a_stranger(no_leaks):
    pid = int(subprocess.check_output(_DETACH, cwd="/", env={}))
    try:
        assert no_leaks.processes() == []
    finally:
        os.kill(pid, 9)


def test_it_finds_a_descriptor(no_leaks):
    with open(os.devnull) as file:
        assert no_leaks.leaked_descriptors() == [f"descriptor {file.fileno()}: /dev/null"]


def test_what_is_declared_long_lived_does_not_count(no_leaks):
    with leaks.long_lived():
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with child:
        assert no_leaks.processes() == no_leaks.leaked_descriptors() == []
