"""gloo still closes a group after a receive times out, and torch still waits where the shim looks."""

import pytest


@pytest.mark.slow
@pytest.mark.torch
def test_a_peer_is_seen_waiting_and_is_released_by_a_rank_that_stays_alive(suite):
    suite.write(
        """
        import threading
        from rankrun._testing.shims import process_groups

        def until(condition):
            while not condition():
                time.sleep(0.01)

        def seen_waiting(what, folder):
            main = threading.main_thread().ident

            def watch():
                until(lambda: process_groups.waiting_for(sys._current_frames()[main], 1)[0] == what)
                (folder / what).touch()

            threading.Thread(target=watch, daemon=True).start()

        @pytest.mark.ranks(2, backend="gloo", timeout=30)
        def test_it(rank, shared_tmp_path):
            world = process_groups.default_group()
            before = process_groups.operations(world)
            assert world is dist.group.WORLD and process_groups.in_step()
            assert process_groups.operations(world) == before + 1
            if rank == 0:
                seen_waiting("group", shared_tmp_path)
                group = dist.new_group()
                seen_waiting("collective", shared_tmp_path)
                for each in (group, world):
                    with pytest.raises(RuntimeError):
                        dist.all_reduce(torch.ones(1), group=each)
                (shared_tmp_path / "released").touch()
            else:
                until((shared_tmp_path / "group").exists)
                group = dist.new_group()
                until((shared_tmp_path / "collective").exists)
                process_groups.close_all()
                until((shared_tmp_path / "released").exists)
        """,
        torch=True,
    )
    run = suite.run()
    assert run.outcomes == {"test_it": "passed"}, run.texts
