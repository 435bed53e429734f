"""Breaking a rank's connections from another thread. tests/observers/test_release.py has their use."""

import pytest

pytestmark = pytest.mark.torch


def test_a_wait_in_gloo_or_at_the_store_ends_with_an_error(cli):
    source = """
    import sys, threading, time, torch, torch.distributed as dist
    from rankrun._rank import threads
    from rankrun._rank.shims import connections

    def fails(wait, is_waiting, close):
        def closer():
            while not is_waiting():
                time.sleep(0.01)
            close()
        threading.Thread(target=closer, daemon=True).start()
        try:
            wait()
        except RuntimeError:
            print("freed")

    dist.init_process_group("gloo")
    assert connections.nccl_under_way() is None and not connections.is_forming_a_group(sys._getframe())
    request = dist.irecv(torch.ones(1), 1 - dist.get_rank())
    dist.barrier()
    fails(request.wait, lambda: threads.main().state == threads.TIMED, connections.close_gloo)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    fails(lambda: store.get("never"), lambda: threads.awaited_port(threads.main()), connections.close_store)
    """
    assert cli.run("-n", 2, "--on-deadlock=warn", cli.write(source)).ok().lines == ["freed"] * 4
