"""What torch.distributed keeps of its groups, and the variables of its calls."""

import pytest

pytestmark = pytest.mark.torch


def test_there_is_nothing_to_tell_before_a_group(plain_torch):
    plain_torch.check("""
        from rankrun._rank.shims import c10d

        assert c10d.group_class() is dist.ProcessGroup
        assert c10d.groups() == c10d.operations_begun() == {} and not c10d.has_gloo_group()
    """)


def test_groups_with_their_members_counts_and_store(plain_torch):
    source = """
        from rankrun._rank.shims import c10d

        start_group()
        world, pair = dist.group.WORLD, dist.new_group([0, 2])
        assert c10d.has_gloo_group() and c10d.members_of(world) == [[0, 3, 1]]
        before = c10d.operations_begun()[world.group_name]
        dist.all_reduce(torch.ones(1))
        if RANK != 1:
            assert c10d.groups() == {world.group_name: world, pair.group_name: pair}
            assert c10d.members_of(pair) == [[0, 3, 2]]
            (dist.recv if RANK else dist.send)(torch.ones(1), 2 - RANK)
        assert c10d.operations_begun()[world.group_name] == before + (1 if RANK == 1 else 2)

        store = c10d.default_store()
        store.set(f"done{RANK}", "")
        store.wait(["done0", "done1", "done2"])
    """
    plain_torch.check(source, ranks=3)


@pytest.mark.torch_from((2, 13), "older_gloo.py names them")
def test_gloos_workers_have_the_name(plain_torch):
    plain_torch.check("""
        from rankrun._rank import threads
        from rankrun._rank.shims import c10d

        start_group()
        until(lambda: c10d.GLOO_WORKER in [thread.name for thread in threads.threads()])
    """)


def test_the_frame_of_a_failed_call_names_its_partners(plain_torch):
    source = """
        import os, sys, traceback
        from rankrun._rank.shims import c10d

        def partners(call, *args, **options):
            try:
                call(torch.ones(1), *args, **options)
            except RuntimeError as error:
                return c10d.partners_in(list(traceback.walk_tb(error.__traceback__))[-1][0])

        start_group()
        if RANK == 1:
            until(lambda: os.path.exists("connected"))
            os._exit(0)
        open("connected", "x").close()
        assert partners(dist.recv, 1) == partners(dist.recv, group_src=1) == [[1, 2, 1]]
        assert partners(dist.all_reduce) == [[0, 2, 1]]
        assert c10d.partners_in(sys._getframe()) is None
    """
    plain_torch.check(source, ranks=2)
