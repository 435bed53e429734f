"""How torch opens the store of a group, and what its stores take."""

import importlib
import sys

import pytest

from rankrun._rank.shims import tcp_store


def test_the_callback_comes_once_the_module_has_run_or_at_once(tmp_path, monkeypatch):
    (tmp_path / "toy_rendezvous.py").write_text("TCPStore = 'defined'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tcp_store, "_RENDEZVOUS", "toy_rendezvous")
    finders, seen = list(sys.meta_path), []
    tcp_store.when_loaded(lambda module: seen.append(module.TCPStore))
    assert seen == []
    importlib.import_module("toy_rendezvous")
    tcp_store.when_loaded(lambda module: seen.append("at once"))
    del sys.modules["toy_rendezvous"]
    assert seen == ["defined", "at once"] and sys.meta_path == finders


@pytest.mark.torch
@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:1234"])
def test_a_group_gets_its_store_from_the_replaced_name_by_keywords(plain_torch, method):
    plain_torch.check(f"""
        import os
        from rankrun._rank.shims import tcp_store

        def open_store(*args, **options):
            calls.append((args, options))
            return dist.HashStore()

        calls = []
        tcp_store.when_loaded(lambda module: tcp_store.replace(module, lambda real: open_store))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1234")
        dist.init_process_group("gloo", {method!r}, rank=0, world_size=1)
        [(args, options)] = calls
        wanted = dict(host_name="127.0.0.1", port=1234, world_size=1, is_master=True, multi_tenant=True)
        assert not args and wanted.items() <= options.items() and options["timeout"].total_seconds()
    """)


@pytest.mark.torch
@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:1234"])
def test_the_caller_of_a_groups_store_has_the_rank_that_the_program_gave(plain_torch, method):
    plain_torch.check(f"""
        import os, sys
        from rankrun._rank.shims import tcp_store
        from rankrun._rank.store import is_making_a_group

        def open_store(**options):
            caller = sys._getframe(1)
            raise LookupError(tcp_store.rank_given(caller), is_making_a_group(caller))

        tcp_store.when_loaded(lambda module: tcp_store.replace(module, lambda real: open_store))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1234")
        seen = None
        try:
            dist.init_process_group("gloo", {method!r}, rank=3, world_size=5)
        except LookupError as error:
            seen = error.args
        assert seen == (3, True), seen
    """)


@pytest.mark.torch
def test_a_store_serves_on_a_given_socket_and_a_second_server_connects_instead(plain_torch):
    plain_torch.check("""
        import os, re, socket
        from rankrun._rank.shims import tcp_store

        parameters = re.findall(r"(\\w+): ", dist.TCPStore.__init__.__doc__)
        assert tuple(parameters[1:8]) == tcp_store._PARAMETERS, parameters

        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        options = dict(host_name="127.0.0.1", port=port, is_master=True, master_listen_fd=listener.detach())
        server = tcp_store.make_store(dist.TCPStore, **options)
        server.set("key", "value")
        tcp_store.connect_instead(dist.TCPStore, lambda asked: asked == str(port))
        assert dist.TCPStore("127.0.0.1", port, None, True).get("key") == b"value"
        assert os.path.getsize("output") == 0
    """)


@pytest.mark.torch
def test_a_file_store_is_noticed_and_has_a_destructor_that_matters(plain_torch):
    plain_torch.check("""
        import os
        from rankrun._rank.shims import tcp_store

        made = []
        tcp_store.when_loaded(lambda module: tcp_store.on_file_store(module, made.append))
        store = dist.FileStore("file", 1)
        store.set("key", "value")
        assert made == ["file"] and os.path.exists("file")
        del store
        assert not os.path.exists("file")
    """)
