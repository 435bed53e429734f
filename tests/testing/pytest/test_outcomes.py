"""One honest result for each test, with real gloo groups. A session costs seconds, so each has many cases."""

import pytest

pytestmark = pytest.mark.torch

PRELUDE = """
        pytestmark = pytest.mark.ranks(2)

        @pytest.fixture
        def barrier_after(rank, request):
            yield
            with open("teardowns", "a") as file:
                print(request.node.name, rank, file=file)
            dist.barrier()

        def total():
            value = torch.ones(1)
            dist.all_reduce(value)
            return value.item()
"""


def run_cases(suite, source):
    """Each test's name ends with the outcome that it must have."""
    run = suite.write(PRELUDE + source, torch=True).run()
    expected = {name: name.rpartition("__")[2].replace("_", " ") for name in run.outcomes}
    assert run.outcomes == expected and len(expected) == source.count("def test_")
    return {name.partition("__")[0].removeprefix("test_"): text for name, text in run.texts.items()}, run


def test_failures(suite):
    texts, run = run_cases(
        suite,
        """
        @pytest.mark.ranks(3)
        def test_peers_wait__failed(rank, barrier_after):
            assert rank != 2, "the cause"
            total()

        def test_peer_sleeps__failed(rank, barrier_after):
            assert rank != 0, "the cause"
            time.sleep(1000)

        def test_peer_passes__failed(rank, barrier_after):
            total()
            assert rank != 1, "the cause"

        def test_alike__failed(barrier_after):
            assert total() == 3

        def test_unlike__failed(rank):
            raise [KeyError("first"), ValueError("second")][rank]

        def test_in_finally__failed(rank):
            try:
                assert rank != 1, "the cause"
                total()
            finally:
                print("leaving")

        @pytest.fixture
        def broken_setup(rank):
            assert rank != 1, "the cause"

        def test_setup__error(barrier_after, broken_setup):
            total()

        @pytest.fixture
        def broken_teardown(rank):
            yield
            assert rank != 1, "the cause"
            dist.barrier()

        def test_teardown__passed_error(broken_teardown):
            total()

        def test_left_alone__failed(rank):
            rank == 0 and total()

        def test_crash__failed(rank):
            print("last words")
            rank == 1 and ctypes.string_at(0)
            total()

        def test_exit__failed(rank):
            rank == 1 and os._exit(0)
            total()

        @pytest.mark.ranks(2, backend="pigeon")
        def test_backend__error():
            pass

        def test_goes_on__passed(barrier_after):
            assert total() == 2 and dist.get_backend() == "gloo"
        """,
    )
    for name, rank in {
        "peers_wait": 2,
        "peer_sleeps": 0,
        "peer_passes": 1,
        "setup": 1,
        "teardown": 1,
    }.items():
        assert "AssertionError: the cause" in texts[name] and f"is from rank {rank} of" in texts[name]
        assert "closed by peer" not in texts[name]
    assert "Ranks 0-1 then lost the connection" in texts["peers_wait"]
    assert "Rank 1 had to be stopped" in texts["peer_sleeps"]
    assert "is from ranks 0-1 of 2" in texts["alike"] and texts["alike"].count("assert 2.0 == 3") == 1
    assert texts["unlike"].index("KeyError: 'first'") < texts["unlike"].index("ValueError: second")
    assert "rank 1" in texts["left_alone"] and "total()" in texts["left_alone"]
    assert all(part in texts["crash"] for part in ("rank 1", "SIGSEGV", "ctypes.string_at(0)"))
    assert run.sections["test_crash__failed"]["Captured stdout rank 1"] == "last words\n"
    assert "rank 1" in texts["exit"] and "pigeon" in texts["backend"].lower()
    assert len(suite.lines("teardowns")) == 3 + 2 * 5, "every rank tears down, whatever happened"


@pytest.mark.slow
def test_skips(suite):
    texts, _ = run_cases(
        suite,
        """
        @pytest.mark.ranks(3)
        def test_peers_wait__skipped(rank, barrier_after):
            rank == 1 and pytest.skip("the reason")
            total()

        def test_peer_runs_on__skipped(rank):
            rank == 0 and pytest.skip("the reason")
            time.sleep(1.5)
            open("ran on", "w").close()

        def test_late_failure__failed(rank):
            total()
            rank == 0 and pytest.skip("the reason")
            time.sleep(1.5)
            assert False, "the cause"

        @pytest.fixture
        def skipping(rank):
            rank == 1 and pytest.skip("the reason")

        def test_in_fixture__skipped(skipping, barrier_after):
            total()

        def test_in_subgroup__skipped(rank):
            group = dist.new_group([0, 1])
            rank == 0 and pytest.skip("the reason")
            dist.recv(torch.ones(1), 0, group)

        def test_peer_forms_a_group__skipped(rank):
            rank == 1 and pytest.skip("the reason")
            dist.new_group([0, 1])

        @pytest.mark.skipif("os.environ['RANK'] == '1'", reason="the reason")
        def test_condition__skipped():
            total()

        @pytest.mark.skip(reason="the reason")
        def test_mark__skipped():
            pass

        class Case(unittest.TestCase):
            def test_unittest__skipped(self):
                dist.get_rank() == 1 and self.skipTest("the reason")
                total()
        """,
    )
    assert "the cause" in texts.pop("late_failure")
    assert all("the reason" in text for text in texts.values())
    assert (suite.path / "ran on").exists()


@pytest.mark.slow
def test_expected_failures(suite):
    texts, _ = run_cases(
        suite,
        """
        @pytest.mark.xfail(strict=True)
        def test_one_rank__xfailed(rank):
            assert rank == 0

        @pytest.mark.xfail(strict=True, raises=KeyError)
        def test_peer_waits__xfailed(rank):
            rank == 1 and {}["key"]
            total()

        @pytest.mark.xfail(raises=KeyError)
        def test_other_exception__failed(rank):
            raise [KeyError(), ValueError("the cause")][rank]

        @pytest.mark.xfail
        def test_loose__xpassed():
            pass

        @pytest.mark.xfail(strict=True)
        def test_strict__failed():
            pass

        @pytest.mark.xfail
        def test_skip__skipped(rank):
            rank == 1 and pytest.skip()
            total()

        def test_imperative__xfailed(rank):
            rank == 1 and pytest.xfail()
            total()

        @pytest.mark.xfail
        def test_crash__xfailed(rank):
            rank == 1 and os.abort()

        @pytest.mark.xfail
        @pytest.mark.ranks(2, timeout=0.5)
        def test_time_out__failed(rank):
            time.sleep(1000) if rank else total()

        class Case(unittest.TestCase):
            @unittest.expectedFailure
            def test_unittest__xfailed(self):
                self.assertEqual(dist.get_rank(), 0)

            @unittest.expectedFailure
            def test_unittest_skip__skipped(self):
                dist.get_rank() == 1 and self.skipTest("no")
                total()

            @unittest.expectedFailure
            def test_unittest_success__failed(self):
                pass
        """,
    )
    assert "the cause" in texts["other_exception"] and "XPASS(strict)" in texts["strict"]
    assert "time.sleep(1000)" in texts["time_out"] and "all_reduce" in texts["time_out"]


@pytest.mark.slow
def test_a_late_failure_beats_an_expected_one_and_a_mere_wait_does_not(suite):
    texts, _ = run_cases(
        suite,
        """
        def late(rank):
            rank == 0 and {}["key"]
            time.sleep(1.6)
            raise ValueError("the cause")

        @pytest.mark.xfail(raises=KeyError)
        def test_late__failed(rank):
            late(rank)

        @pytest.mark.xfail(raises=KeyError)
        def test_peer_waits_at_the_store__xfailed(rank):
            rank == 0 and {}["key"]
            dist.distributed_c10d._get_default_store().get("never set")

        @pytest.mark.ranks(2, timeout=4)
        def test_peer_waits_for_any_rank__xfailed(rank):
            rank == 0 and pytest.xfail()
            dist.recv(torch.ones(1), group=dist.group.WORLD)

        @pytest.mark.ranks(2, timeout=2)
        def test_peer_hangs_by_itself__failed(rank):
            rank == 0 and pytest.xfail()
            time.sleep(1000)
        """,
    )
    assert "the cause" in texts["late"] and "time.sleep(1000)" in texts["peer_hangs_by_itself"]


def test_a_late_failure_beats_an_expected_one_under_the_decorator(suite):
    source = """
        def fail(seconds=0):
            time.sleep(seconds)
            raise ValueError("the cause")

        class Case(unittest.TestCase):
            @pytest.mark.xfail(raises=KeyError)
            @rankrun.testing.ranks(2, backend=None)
            def test_late(self):
                {}["key"] if os.environ["RANK"] == "0" else fail(1.6)

            @pytest.mark.xfail(raises=KeyError)
            @rankrun.testing.ranks(2, backend=None)
            def test_alone(self):
                os.environ["RANK"] == "0" and {}["key"]

            @unittest.expectedFailure
            @rankrun.testing.ranks(2, backend=None)
            def test_clean_up(self):
                {}["key"] if os.environ["RANK"] == "0" else self.addCleanup(fail)
        """
    run = suite.write(source).run()
    assert run.outcomes == {"test_late": "failed", "test_alone": "xfailed", "test_clean_up": "failed"}
    assert "the cause" in run.texts["test_late"] and "the cause" in run.texts["test_clean_up"]


@pytest.mark.slow
@pytest.mark.proof
def test_a_deadlock_is_no_expected_failure(suite):
    texts, _ = run_cases(
        suite,
        """
        @pytest.mark.xfail
        def test_deadlock__failed(rank):
            dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
        """,
    )
    assert all(word in texts["deadlock"] for word in ("test deadlocked", "barrier", "broadcast"))


@pytest.mark.slow
@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests(suite):
    _, run = run_cases(
        suite,
        """
        def test_in_step__failed(rank, subtests):
            for number in range(3):
                with subtests.test(number=number):
                    assert total() == 2
                    assert (rank, number) != (1, 1), "the cause"

        class Case(unittest.TestCase):
            def test_out_of_step__failed(self):
                for number in range(3):
                    with self.subTest(number=number):
                        self.assertFalse(dist.get_rank() == 1 and number == 1, "the cause")
                        total()

        def test_after_a_slow_skip__failed(rank, subtests):
            with subtests.test("first"):
                time.sleep(3 * rank)
                pytest.skip("on all ranks")
            with subtests.test("second"):
                assert total() == 2 + rank

        def test_one_skips_a_collective__skipped(rank, subtests):
            with subtests.test("first"):
                pytest.skip("on one rank") if rank else total()
            total()
        """,
    )
    assert [word for word, _ in run.subtests["test_after_a_slow_skip__failed"]] == ["skipped", "failed"]
    assert [word for word, _ in run.subtests["test_in_step__failed"]] == ["passed", "failed", "passed"]
    assert run.stdout.count("this failure is from rank 1") == 3 and "closed by peer" not in run.stdout


@pytest.mark.slow
def test_torch_is_as_fresh_as_in_a_new_process_and_late_imports_are_learnt(suite):
    run_cases(
        suite,
        """
        import numpy
        torch.manual_seed(3)

        def test_generators__passed():
            assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
            draws = [None, None]
            dist.all_gather_object(draws, numpy.random.rand())
            assert draws[0] != draws[1]

        def runs_the_compilers_modules():
            assert "torch._dynamo" not in sys.modules
            ran = []
            sys.addaudithook(lambda event, args: event == "exec" and ran.append(args[0].co_filename))
            torch.optim.SGD([torch.ones(1, requires_grad=True)])
            return sys.modules["torch._dynamo"].__file__ in ran

        @pytest.mark.ranks(1)
        def test_first_optimizer__passed():
            assert runs_the_compilers_modules()

        def test_later__passed():
            assert not runs_the_compilers_modules()
        """,
    )
