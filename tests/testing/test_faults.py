"""What `inject=` makes of a test, and that the example can tell a broken resume."""

import pytest
from support.running import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.torch]

SUITE = """
def is_second_run():
    return os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"

def work(count=4):
    for number in range(count):
        dist.all_reduce(torch.ones(1))
        if rankrun.preempted():
            return number

@pytest.mark.parametrize("kind", [
    pytest.param(kind, marks=pytest.mark.ranks(2, inject=f"{kind}:rank=1,collective=3"))
    for kind in ("kill", "raise", "preempt")
])
def test_again(kind, rank, shared_tmp_path, tmp_path):
    print("second" if is_second_run() else "first")
    assert (shared_tmp_path / str(rank)).exists() == is_second_run()
    (shared_tmp_path / str(rank)).touch()
    if work() is None:
        pytest.fail(f"came to its end in the second run: {is_second_run()}")

@pytest.mark.ranks(1, inject="hang:rank=0,collective=1", timeout=5)
def test_hang():
    work()
    assert is_second_run()

@pytest.mark.ranks(1, inject="preempt:rank=0,collective=1")
def test_preempted_before_it_asks():
    work()
    assert is_second_run()

@pytest.mark.ranks(1, inject="preempt:rank=0,collective=2")
def test_fails_as_it_saves():
    assert work() is None

@pytest.mark.ranks(2, inject="slow:rank=1,collective=2,seconds=0.01")
def test_fails_after_a_delay():
    work()
    assert is_second_run()

@pytest.mark.ranks(1, inject="raise:rank=0,collective=2")
@pytest.mark.parametrize("is_right", [True, False])
def test_caught(is_right):
    try:
        work()
    except RuntimeError as error:
        assert is_right, error

@pytest.mark.ranks(1, inject="raise:rank=0,collective=2")
def test_raised_in_a_callback_and_wrapped_twice():
    try:
        try:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: work()).wait()
        except RuntimeError as error:
            raise ValueError("in a step") from error
    except ValueError as error:
        raise OSError("in an epoch") from error
    assert is_second_run()

@pytest.mark.ranks(1, inject="preempt:rank=0,collective=2")
@pytest.mark.parametrize("code", [0, 143, 1])
def test_exits_when_preempted(code):
    import signal, sys
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(code))
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    assert is_second_run()

@pytest.mark.ranks(1, inject="slow:rank=0,collective=2,seconds=0.01")
def test_exits_after_a_delay():
    work()
    if not is_second_run():
        raise SystemExit(0)

@pytest.mark.xfail
@pytest.mark.ranks(2, inject="kill:rank=1,collective=5")
def test_never_fires():
    work()

@pytest.mark.ranks(2, inject="kill:rank=1,collective=5")
def test_fails_first():
    work()
    assert is_second_run()

@pytest.mark.ranks(2, inject="kill:rank=1,collective=5")
def test_skips_first(rank):
    work() if rank else pytest.skip()

@pytest.mark.ranks(2, inject="kill:rank=2,step=1")
def test_no_such_rank(): ...

@pytest.mark.ranks(2, inject="kill:rank=1,step=1", reuse=True)
def test_reused(): ...

class TestDecorator(unittest.TestCase):
    @rankrun.testing.ranks(2, inject="raise:rank=1,collective=2")
    def test_method_again(self):
        work()
        assert is_second_run()

    @rankrun.testing.ranks(1, inject="kill:rank=0,collective=5")
    def test_method_never_fires(self):
        work()
"""


def test_a_test_runs_again_only_if_the_fault_has_ended_it(suite):
    run = suite.write(SUITE, torch=True).run()
    again = [f"test_again[{kind}]" for kind in ("kill", "raise", "preempt")]
    failures = {
        **dict.fromkeys(again, "came to its end in the second run: True"),
        "test_fails_as_it_saves": "assert 1 is None",
        "test_fails_after_a_delay": "assert False",
        "test_caught[False]": "AssertionError",
        "test_exits_when_preempted[1]": "SystemExit: 1",
        "test_exits_after_a_delay": "SystemExit: 0",
        "test_fails_first": "assert False",
        "test_never_fires": "came only as far as collective 4, so kill:rank=1,collective=5 never fired",
        "test_method_never_fires": "came only as far as collective 4",
    }
    errors = {"test_no_such_rank": "the job has ranks 0 to 1", "test_reused": "Leave out reuse"}
    passes = ["test_hang", "test_preempted_before_it_asks", "test_caught[True]", "test_method_again"]
    passes += [f"test_exits_when_preempted[{code}]" for code in (0, 143)]
    passes += ["test_raised_in_a_callback_and_wrapped_twice"]
    assert run.outcomes == {
        **dict.fromkeys(failures, "failed"),
        **dict.fromkeys(errors, "error"),
        **dict.fromkeys(passes, "passed"),
        "test_skips_first": "skipped",
    }
    for name, words in (failures | errors).items():
        assert words in run.texts[name], name
    assert "rankrun: injected" not in run.result.stderr.str()
    for name in again:
        first, divider, second = run.sections[name]["Captured stdout rank 1"].splitlines()
        assert (first, second) == ("first", "second") and "runs again" in divider


def test_the_example_fails_if_the_resume_forgets_a_part(suite):
    training, test = ((ROOT / "examples" / name).read_text() for name in ("resume.py", "test_resume.py"))
    lines = {
        "sampler": 'position = state["sampler"]',
        "optimizer": 'optimizer.load_state_dict(state["optimizer"])',
    }
    for part, line in lines.items():
        assert training.count(line) == 1
        (suite.path / f"without_{part}.py").write_text(training.replace(line, "pass"))
        changed = test.replace("import resume", f"import without_{part} as resume")
        (suite.path / f"test_{part}.py").write_text(changed.replace("def test_", f"def test_{part}_"))
    run = suite.run()
    assert list(run.outcomes.values()) == ["failed"] * 2
    assert all("Tensor-likes are not equal" in text for text in run.texts.values())
