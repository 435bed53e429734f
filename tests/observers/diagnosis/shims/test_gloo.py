"""What torch keeps of a gloo group, the names of its threads, and the variables of its waiting calls."""

import pytest

pytestmark = pytest.mark.torch


def test_a_group_with_its_store_time_out_and_threads(plain_torch):
    plain_torch.check("""
        import os, socket
        from datetime import timedelta
        from rankrun._observers.diagnosis.shims import gloo
        from rankrun._rank import threads
        from rankrun._rank.shims import c10d, older_gloo, tcp_store

        older_gloo.modernize()
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        options = dict(host_name="127.0.0.1", port=port, is_master=True, master_listen_fd=listener.detach())
        store = tcp_store.make_store(dist.TCPStore, **options)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        group = dist.new_group([0], timeout=timedelta(seconds=7))
        assert gloo.groups() == [dist.group.WORLD, group] and gloo.timeout_of(group) == 7
        assert gloo.is_the_jobs(group) and gloo.meeting_place() == str(port)

        def are_all_known():  # each thread takes its name as it starts
            names = [one.name for one in threads.threads() if one.id != os.getpid()]
            others = sorted(name for name in names if not name.startswith(gloo.BYSTANDERS))
            return others == [c10d.GLOO_POLLER] * 2 + [c10d.GLOO_WORKER] * gloo.worker_count()

        until(are_all_known)
    """)


def test_the_variables_of_a_receive_and_of_a_group_that_is_forming(plain_torch):
    source = """
        import os, sys, threading
        from datetime import timedelta
        from rankrun._observers.diagnosis.shims import gloo
        from rankrun._rank.shims import c10d

        def calls():
            dist.new_group([0, 1], timeout=timedelta(seconds=40))
            dist.recv(torch.ones(1), 1, tag=5)

        def arguments():
            frame = sys._current_frames()[thread.ident]
            return gloo.arguments_in(frame) if frame.f_globals["__name__"] == c10d.MODULE else {}

        start_group()
        if RANK == 1:
            until(lambda: os.path.exists("forming"))
            dist.new_group([0, 1])
            until(lambda: os.path.exists("receiving"))
            dist.send(torch.ones(1), 0, tag=5)
        else:
            thread = threading.Thread(target=calls)
            thread.start()
            until(lambda: gloo.forming_group(arguments()) == ("1", [0, 1], 40))
            open("forming", "x").close()
            until(lambda: arguments().get("tag") == 5 and c10d.other_end(dist.group.WORLD, arguments()) == 1)
            open("receiving", "x").close()
            thread.join()
        assert gloo.meeting_place() == "store"
    """
    plain_torch.check(source, ranks=2)
