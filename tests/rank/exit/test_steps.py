"""The order of a rank's exit, with each step replaced by a note of it. No process is started."""

import sys
from types import SimpleNamespace

import pytest

from rankrun._rank import exit as ending
from rankrun._wire.messages import Done

EARLY = ["join_threads", "run_exit_handlers"]
SAVING = [*EARLY, "finalize_objects", "finish_gpu_work", "flush_streams"]
FINALIZING = ["allow_finalization", "drop_handlers"]
QUICKLY = ["free_modules", "flush_streams", "exit_natively"]


class Ending:
    def __init__(self, monkeypatch):
        self.steps, self.raises, self.is_quick, self.under_way = [], {}, False, [False]
        self.link = SimpleNamespace(rank=3, in_rank=True, leaving=False, linger=1.0, send=self.steps.append)
        self.link.program, self.link.unfreed = SimpleNamespace(kind="entry"), []
        self.link.hold, self.link.drop_handlers = self.steps.append, self._noting("drop_handlers")
        owners = {
            ending.python_exit: EARLY,
            ending.finalizers: ["finalize_objects"],
            ending.groups: ["finish_gpu_work", "allow_finalization"],
            ending.quick: ["free_modules", "exit_natively"],
            ending: ["flush_streams"],
        }
        for owner, names in owners.items():
            for name in names:
                monkeypatch.setattr(owner, name, self._noting(name))
        monkeypatch.setattr(ending.finalizers, "hold_threads_modules", lambda: False)
        monkeypatch.setattr(ending.quick, "loses_nothing", lambda link: self.is_quick)
        monkeypatch.setattr(ending.groups, "has_operations_under_way", lambda: self.under_way.pop())
        monkeypatch.setattr(ending.python_exit, "call_before_modules_go", lambda step: step())
        monkeypatch.setattr(ending, "sys", SimpleNamespace(modules={}, __excepthook__=sys.__excepthook__))

    def leave(self, code):
        with pytest.raises(SystemExit) as end:
            ending.leave(self.link, code, code == 0, lambda error: 9)
        return end.value.code

    def _noting(self, name):
        def step(*args, **options):
            assert self.link.leaving == (name != "join_threads")
            self.steps.append(name)
            if name in self.raises:
                raise self.raises[name]

        return step


@pytest.fixture
def rank(monkeypatch):
    return Ending(monkeypatch)


def test_a_script_without_torch_goes_straight_to_pythons_exit(rank):
    rank.link.program.kind = "script"
    assert rank.leave(0) == 0
    assert rank.steps == [*EARLY, "drop_handlers"]


def test_a_rank_saves_before_it_is_done_and_lingers_before_it_finalizes(rank):
    assert rank.leave(0) == 0
    assert rank.steps == [*SAVING, Done(3, 0, True), 1.0, *FINALIZING]


def test_a_quick_exit_differs_only_inside_finalization(rank):
    rank.is_quick = True
    assert rank.leave(0) == 0
    assert rank.steps == [*SAVING, Done(3, 0, True), 1.0, *FINALIZING, *QUICKLY]


def test_a_script_without_torch_can_end_quickly_too(rank):
    rank.link.program.kind, rank.is_quick = "script", True
    assert rank.leave(0) == 0
    assert rank.steps == [*EARLY, "finalize_objects", "drop_handlers", *QUICKLY]


def test_a_rank_stays_while_a_collective_is_under_way(rank):
    rank.under_way = [False, True, True]
    rank.leave(0)
    assert rank.steps == [*SAVING, Done(3, 0, True), 1.0, 0.02, 0.02, *FINALIZING]


@pytest.mark.parametrize(
    ("is_quick", "peers_are_done", "left"), [(True, True, ["group"]), (True, False, []), (False, True, [])]
)
def test_a_destroyed_group_is_freed_unless_all_end_quickly(rank, is_quick, peers_are_done, left):
    rank.is_quick, rank.link.unfreed, rank.link.hold = is_quick, ["group"], lambda _: peers_are_done
    rank.leave(0)
    assert rank.link.unfreed == left


def test_a_failed_rank_waits_for_neither_its_gpus_nor_its_peers(rank):
    assert rank.leave(2) == 2
    assert rank.steps == [*EARLY, "finalize_objects", "flush_streams", Done(3, 2, False), *FINALIZING]


def test_an_error_on_the_gpu_fails_the_rank(rank):
    rank.raises["finish_gpu_work"] = RuntimeError()
    assert rank.leave(0) == 9
    assert rank.steps == [*SAVING, Done(3, 9, True), *FINALIZING]


@pytest.mark.parametrize("step", [*EARLY, "finalize_objects"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_the_programs_exit_work_skips_nothing(rank, capsys, step, error):
    rank.raises[step] = error()
    assert rank.leave(0) == 0
    assert rank.steps == [*SAVING, Done(3, 0, True), 1.0, *FINALIZING]
    assert (error.__name__ in capsys.readouterr().err) == (error is not KeyboardInterrupt)
