"""elastic_launch and LaunchConfig, with functions and with commands."""

import dataclasses
import inspect
import os
import signal
import sys
import time

import pytest

from rankrun.compat.torchrun import LaunchConfig, elastic_launch

NODE = """
    import os, sys
    from rankrun.compat.torchrun import LaunchConfig, elastic_launch

    def place():
        return os.environ["GROUP_RANK"], os.environ["WORLD_SIZE"]

    if __name__ == "__main__":
        node, endpoint = int(sys.argv[1]), sys.argv[2]
        meeting = {"rdzv_backend": "static", "rdzv_endpoint": endpoint, "rdzv_configs": {"rank": node}}
        print(elastic_launch(LaunchConfig(2, 2, node + 1, **meeting), eval(sys.argv[3]))())
"""


@pytest.fixture(autouse=True)
def _in_folder(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)


def test_a_function_is_restarted_and_gives_its_values_by_rank():
    def work(name, number):
        rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
        assert attempt != "0" or rank != 1
        if rank == 2:
            sys.exit(0)
        return name, number + rank, attempt, os.environ["ROLE_NAME"], os.environ["TORCHELASTIC_RUN_ID"]

    found = elastic_launch(LaunchConfig(1, 1, 3, run_id="r7"), work)("gpu${local_rank}", 10)
    shared = "1", "default_role", "r7"
    assert found == {0: ("gpu0", 10, *shared), 1: ("gpu1", 11, *shared), 2: None}


@pytest.mark.slow
@pytest.mark.torch
def test_queues_locks_and_shared_memory_reach_every_attempt(cli):
    script = cli.write("""
        import multiprocessing, os, torch
        from rankrun.compat.torchrun import LaunchConfig, elastic_launch

        def report(shared):
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
            with shared["count"].get_lock():
                shared["count"].value += 1
            shared["queue"].put(os.environ["RANK"])
            return "done"

        def hogwild(model):
            model.bias.data[int(os.environ["RANK"])] = 7

        if __name__ == "__main__":
            config, spawn = LaunchConfig(1, 1, 2), multiprocessing.get_context("spawn")
            queue, count, model = spawn.Queue(), spawn.Value("i"), torch.nn.Linear(1, 2).share_memory()
            print(elastic_launch(config, report)({"queue": queue, "count": count}))
            elastic_launch(config, hogwild)(model)
            print(sorted([queue.get(), queue.get()]), count.value, model.bias.tolist())
    """)
    assert cli.python(script).ok().stdout == "{0: 'done', 1: 'done'}\n['0', '1'] 2 [7.0, 7.0]\n"


def test_commands_give_none_and_this_pythons_programs_start_warm(cli, capfd, monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "5")
    monkeypatch.setenv("PYTHON_EXEC", "false")
    code = "import sys; print(sys.argv[1], 'rankrun._rank.main' in sys.modules, sys.flags.optimize)"
    cli.write(code, "show.py")
    for words in (["-u", "show.py"], ["-m", "show"], ["-c", code], ["-O", "show.py"]):
        assert elastic_launch(LaunchConfig(1, 1, 1), sys.executable)(*words, 7) == {0: None}
    assert capfd.readouterr().out.splitlines() == [*["7 True 0"] * 3, "7 False 1"]
    assert elastic_launch(LaunchConfig(1, 1, 2), "echo")("${local_rank}") == {0: None, 1: None}
    assert sorted(capfd.readouterr().out.split()) == ["0", "1"]


@pytest.mark.parametrize(
    ("entrypoint", "values"),
    [
        ("place", ["{0: ('0', '3')}", "{1: ('1', '3'), 2: ('1', '3')}"]),
        ("'true'", ["{0: None}", "{1: None, 2: None}"]),
    ],
)
def test_each_node_gets_its_own_ranks_values(cli, port, entrypoint, values):
    script = cli.write(NODE)
    nodes = [cli.start(script, n, f"127.0.0.1:{port}", entrypoint, command=[sys.executable]) for n in (0, 1)]
    assert [node.wait().ok().stdout.strip() for node in nodes] == values


@pytest.mark.torch
def test_a_functions_failure_reads_as_if_recorded_and_torchs_config_has_its_logs(cli, capfd, monkeypatch):
    from torch.distributed import launcher
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    def train():
        if os.environ["RANK"] == "0":
            time.sleep(100)
        print("loading")
        raise KeyError("bad batch")

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # a driver would keep descriptors open here
    logs = DefaultLogsSpecs("logs", tee={1: Std.OUT})
    config = launcher.LaunchConfig(1, 1, 2, logs, max_restarts=0, log_line_prefix_template="<${rank}>")
    with pytest.raises(ChildFailedError, match=r"(?s)train FAILED.*KeyError: 'bad batch'") as caught:
        elastic_launch(config, train)()
    assert list(caught.value.failures) == [1]
    assert caught.value.failures[1].message["message"] == "KeyError: 'bad batch'"
    assert capfd.readouterr().out == "<1>loading\n"
    assert [file.read_text() for file in cli.folder.glob("logs/*/attempt_0/1/stdout.log")] == ["loading\n"]


@pytest.mark.torch
def test_a_listed_signal_stops_a_function():
    from torch.distributed.elastic.multiprocessing import SignalException

    def work(caller):
        os.kill(caller, signal.SIGUSR1)
        time.sleep(100)

    with pytest.raises(SignalException) as caught:
        elastic_launch(LaunchConfig(1, 1, 1, signals_to_handle="SIGUSR1"), work)(os.getpid())
    assert caught.value.sigval == signal.SIGUSR1


@pytest.mark.parametrize(
    ("fields", "entrypoint", "said"),
    [
        ({}, None, "needs an entrypoint"),
        ({"max_nodes": 2}, print, "etcd is not supported"),
        ({"rdzv_backend": "static", "rdzv_endpoint": "127.0.0.1:1"}, print, "rank"),
        ({"rdzv_backend": "static", "rdzv_configs": {"rank": 0}}, "true", "rdzv_endpoint"),
        ({"shutdown_timeout": -1}, print, "non-negative"),
    ],
)
def test_what_cannot_work_is_a_value_error(fields, entrypoint, said):
    with pytest.raises(ValueError, match=said):
        elastic_launch(
            LaunchConfig(**{"min_nodes": 1, "max_nodes": 1, "nproc_per_node": 1} | fields), entrypoint
        )()


@pytest.mark.torch
@pytest.mark.torch_from((2, 13), "an older class lacks some fields")
def test_the_signatures_and_defaults_are_torchs():
    from torch.distributed import launcher
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.numa.binding import AffinityMode, NumaOptions

    def fields(config, **given):
        found = dataclasses.asdict(config(1, 2, 3, logs, **given))
        return list((found | {"logs_specs": None, "exit_barrier_timeout": None}).items())  # 2.13 lacks that

    logs = DefaultLogsSpecs(os.devnull)
    for given in ({}, {"rdzv_timeout": 5}, {"rdzv_configs": {"timeout": 7}}):
        assert fields(LaunchConfig, **given) == fields(launcher.LaunchConfig, **given)
    ours, theirs = (
        list(inspect.signature(it).parameters) for it in (elastic_launch, launcher.elastic_launch)
    )
    assert ours == theirs

    class Mine(DefaultLogsSpecs):
        def reify(self, envs): ...

    with pytest.raises(ValueError, match="logs_specs is a Mine"):
        elastic_launch(LaunchConfig(1, 1, 1, Mine(os.devnull)), "true")()
    optional = NumaOptions(AffinityMode.NODE, should_fall_back_if_binding_fails=True)
    assert elastic_launch(LaunchConfig(1, 1, 1, logs, numa_options=optional), "true")() == {0: None}
