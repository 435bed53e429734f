"""What torchrun passes over, and what it raises ValueError for. The real one checks the tables."""

import sys
from types import SimpleNamespace

import pytest

from rankrun.compat import torchrun

C10D = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port}"
IGNORED = [
    f"{C10D} --nnodes=1:2 --rdzv-conf=other=1,last_call_timeout=1,timeout=5'",
    f"{C10D} --node-rank=-1 --master-port=99999 --max-restarts=99999999",
    "--standalone --rdzv-backend=mine --rdzv-endpoint=a:b --rdzv-conf=timeout=x --node-rank=7",
    "--node-rank=3 --log-dir= --signals-to-handle=TERM,SIGTERM --event-log-handler=dynamic_rendezvous",
    "--rdzv-endpoint=127.0.0.1:{port} --master-port=-1 --rdzv-conf=join_timeout=x,store_type=y,is_host=z",
    "--rdzv-backend=c10d --rdzv-conf=store_type=file --rdzv-endpoint=store --local-ranks-filter=-1 --tee=7:1",
]
BAD_VALUES = [
    "--logs-specs=missing",
    "--nproc-per-node=many",
    "--nnodes=two",
    "--tee=4",
    "--redirects=0:1,2",
    "--local-ranks-filter=a",
    "--shutdown-timeout=-1",
    "--module",
    "--rdzv-backend=mine",
    "--rdzv-endpoint=127.0.0.1",
    "--standalone --rdzv-conf=other",
    "--standalone --rdzv-conf=join_timeout=x",
    "--rdzv-conf=other=1,",
    "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:port",
    f"{C10D} --rdzv-conf=is_host=maybe",
    f"{C10D} --rdzv-conf=store_type=mine",
    f"{C10D} --rdzv-conf=read_timeout=0",
    f"{C10D} --rdzv-conf=join_timeout=soon",
]
BAD_WORDS = [
    "--max-restarts=a",
    "--start-method=thread",
    "--numa-binding=near",
    "--monitor-interval=x",
    "--no",
]


def words_of(line, port):
    return [*line.format(port=port).split(), "--no-python", "touch", "ran"]


@pytest.fixture(params=["main", "run"])
def launch(request, cli, port, monkeypatch):
    monkeypatch.chdir(cli.folder)
    if request.param == "main":
        return lambda line: torchrun.main(words_of(line, port))
    return lambda line: torchrun.run(torchrun.parse_args(words_of(line, port)))


@pytest.mark.slow
@pytest.mark.parametrize("line", IGNORED)
def test_what_does_not_apply_is_ignored(cli, launch, line):
    launch(line)
    assert (cli.folder / "ran").exists()


@pytest.mark.parametrize("line", BAD_VALUES)
def test_a_bad_value_raises(launch, line):
    with pytest.raises(ValueError, match=r"--\w"):
        launch(line)


@pytest.mark.parametrize("line", BAD_WORDS)
def test_bad_words_exit(launch, line):
    with pytest.raises(SystemExit, match="2"):
        launch(line)


def test_the_callers_torch_counts_the_devices(monkeypatch, capsys):
    def stand_in(count):
        return SimpleNamespace(is_available=lambda: count > 0, device_count=lambda: count)

    torch = SimpleNamespace(cuda=stand_in(3), npu=stand_in(5), accelerator=stand_in(7), xpu=stand_in(0))
    monkeypatch.setitem(sys.modules, "torch", torch)
    for kind, last in {"gpu": 2, "npu": 4, "auto": 6}.items():
        torchrun.main(["--dry-run", f"--nproc-per-node={kind}", "--no-python", "true"])
        assert f"ranks 0-{last}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.torch_from((2, 13), "an older torchrun lacks some of these flags")
def test_torchrun_agrees(plain_torch, port):
    tables = {"ran": IGNORED, "ValueError": BAD_VALUES, "SystemExit": BAD_WORDS}
    cases = [(words_of(line, port), end) for end, lines in tables.items() for line in lines]
    plain_torch.check(f"""
        import os
        from torch.distributed import run

        for words, expected in {cases}:
            if not (child := os.fork()):  # a store would keep the port
                try:
                    run.main(words)
                    os.remove(end := "ran")
                except BaseException as error:
                    end = type(error).__name__
                print(words, end, flush=True)
                os._exit(end != expected)
            assert os.waitpid(child, 0)[1] == 0
    """)
