"""The private C modules still act on the same state as the public ones."""

import importlib
import locale
import random
import sys
import threading

from rankrun._warm.shims import built_in


def test_the_locale_is_the_processs_own():
    before = built_in.locale()
    try:
        built_in.locale("C.UTF-8")
        assert locale.setlocale(locale.LC_ALL) == built_in.locale() == "C.UTF-8"
    finally:
        built_in.locale(before)


def test_the_twister_goes_on_from_a_public_generators_state():
    public, twin = random.Random(7), built_in.mersenne_twister()
    twin.setstate(public.getstate()[1])
    assert twin.getrandbits(64) == public.getrandbits(64) and twin.getstate() == public.getstate()[1]


def test_the_lock_holds_up_another_threads_import(cli, monkeypatch):
    cli.write("", "held_up.py")
    monkeypatch.syspath_prepend(cli.folder)
    thread = threading.Thread(target=importlib.import_module, args=["held_up"])
    built_in.acquire_import_lock()
    try:
        thread.start()
        thread.join(0.1)
        assert "held_up" not in sys.modules
    finally:
        built_in.release_import_lock()
    thread.join(60)
    assert sys.modules.pop("held_up")
