"""Ranks that serve several tests."""

import pytest

FIXTURES = """
        def note(*words):
            with open("seen", "a") as file:
                print(*words, file=file)

        @pytest.fixture(scope="module")
        def model(rank):
            rank == 0 and note("up")
            yield os.getpid()
            rank == 0 and note("down")
"""


@pytest.mark.slow
@pytest.mark.torch
def test_ranks_are_kept_until_they_may_be_out_of_step(suite):
    suite.write(
        FIXTURES
        + """
        @pytest.mark.ranks(3, reuse=True, timeout=20)
        @pytest.mark.parametrize(
            "case",
            "first send all_skip after_skip fail a one_skips b crash c stray d destroy e alone f".split(),
        )
        def test_it(case, rank, model):
            assert model == os.getpid()
            rank == 0 and note(case)
            print(case)
            if case == "all_skip" or (case, rank) == ("one_skips", 1):
                pytest.skip()
            assert (case, rank) != ("fail", 1)
            (case, rank) == ("crash", 1) and os.abort()
            (case, rank) == ("alone", 0) and dist.barrier()
            if case == "alone":
                return
            value = torch.tensor([len(case)])
            dist.all_reduce(value)
            assert value == 3 * len(case)
            if case == "send" and rank < 2:
                (dist.send if rank else dist.recv)(value, 1 - rank)
            if (case, rank) == ("stray", 0):
                dist.all_reduce(value, async_op=True)
            if case == "destroy":
                dist.destroy_process_group()
        """,
        torch=True,
    )
    run = suite.run()
    unusual = {name[8:-1]: word for name, word in run.outcomes.items() if word != "passed"}
    skipped, failed = ("all_skip", "one_skips"), ("fail", "crash", "alone")
    assert unusual == dict.fromkeys(skipped, "skipped") | dict.fromkeys(failed, "failed")
    assert "ranks 1-2 had finished the test" in run.texts["test_it[alone]"]
    crews = (
        "first send all_skip after_skip fail",
        "a one_skips",
        "b crash",
        "c stray",
        "d destroy",
        "e alone",
        "f",
    )
    assert " ".join(suite.lines("seen")) == " ".join(f"up {cases} down" for cases in crews)
    for name, sections in run.sections.items():
        assert sections["Captured stdout rank 1"] == f"{name[8:-1]}\n"


def test_kept_ranks_wait_through_other_tests_and_end_with_their_module(suite):
    suite.write(
        FIXTURES
        + """
        reused = pytest.mark.ranks(1, 2, backend=None, reuse=True)

        @pytest.fixture(scope="class")
        def fragile(world_size):
            yield
            assert world_size == 1, "the class's teardown"

        class TestFirst:
            @reused
            def test_a(self, model, fragile):
                pass

            def test_plain(self):
                pass

        @pytest.mark.ranks(2, backend=None)
        def test_fresh(rank):
            rank == 0 and note("fresh")

        @reused
        def test_b(model, world_size):
            assert world_size == 1 or model == os.getpid()

        @pytest.mark.skip
        @reused
        def test_skipped():
            pass
        """
    )
    suite.write("def test_next():\n    assert open('seen').read().count('down') == 3\n", "test_z.py")
    run = suite.run()
    assert run.outcomes.pop("test_plain") == "passed error"
    assert "the class's teardown" in run.texts["test_plain"]
    assert set(run.outcomes.values()) == {"passed", "skipped"}
    assert suite.lines("seen") == ["up", "up", "down", "fresh", "up", "down", "down"], (
        "a failed teardown costs the pair"
    )


def test_ranks_that_die_between_tests_are_replaced_and_stopping_early_tears_down(suite):
    suite.write(
        FIXTURES
        + """
        import psutil
        reused = pytest.mark.ranks(1, backend=None, reuse=True)

        @reused
        def test_a(model):
            open("pid", "w").write(str(model))

        def test_kill():
            rank = psutil.Process(int(open("pid").read()))
            rank.kill()
            rank.wait(10)

        @reused
        def test_b(model):
            pass

        def test_stop():
            assert False

        @reused
        def test_never():
            pass
        """
    )
    run = suite.run("-x")
    assert run.outcomes == {
        "test_a": "passed",
        "test_kill": "passed",
        "test_b": "passed",
        "test_stop": "failed",
    }
    assert suite.lines("seen") == ["up", "up", "down"]
