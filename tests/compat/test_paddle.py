"""Paddle's test harness, with workers that do not need Paddle."""

import gc
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.waiting import alive

from rankrun.compat import paddle

WORKER = """
    import json, os, sys, time
    from pathlib import Path
    from rankrun.compat.paddle import TestCollectiveAPIRunnerBase, runtime_main

    class Runner(TestCollectiveAPIRunnerBase):
        def check_pass(self, *args, **kwargs):
            rank = os.environ["PADDLE_TRAINER_ID"]
            print("output of", rank)
            print("warning of", rank, file=sys.stderr)
            seen = {"env": dict(os.environ), "call": [args, kwargs], "pid": os.getpid()}
            Path(f"seen-{rank}").write_text(json.dumps(seen))
            if sys.argv[1:] == ["fail"] and rank == "1":
                raise KeyError("no such label")
            if sys.argv[1:]:
                time.sleep(600)

    runtime_main(Runner, "allreduce")
"""
TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture
def case(cli, tmp_path, monkeypatch):
    cli.write(WORKER, "worker.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    case = paddle.TestDistBase()
    case.setUp()
    yield case
    case.doCleanups()


def seen(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("seen-*"))]


def test_the_environment_is_built_from_nothing(case, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", "1")
    given = {
        "WANTED": "1",
        "PADDLE_JOB_ID": "x",
        "http_proxy": "x",
        "GLOG_v": "3",
        "CUDA_VISIBLE_DEVICES": "",
    }
    case.check_with_place("worker.py", "gloo", check_error_log=True, need_envs=given)
    [worker] = seen(tmp_path)
    assert worker["call"] == [[], {"static_mode": 0}]
    assert not {"OUTSIDE", "HOME", "PADDLE_JOB_ID", "http_proxy"} & {*worker["env"]}
    wanted = {"WANTED": "1", "BACKEND": "gloo", "PATH": os.environ["PATH"], "GLOG_v": "0"}
    wanted |= {
        "GLOO_LOG_LEVEL": "TRACE",
        "FLAGS_fraction_of_gpu_memory_to_use": "0.15",
        "NCCL_P2P_DISABLE": "1",
    }
    assert wanted.items() <= worker["env"].items()


def test_each_device_gets_a_worker_and_a_log(case, tmp_path, capfd):
    logs = Path(case.temp_dir.name)
    for _ in range(2):
        case.check_with_place("worker.py", need_envs={**os.environ, **TWO_GPUS})
    workers = seen(tmp_path)
    assert len(workers) == 2
    for rank, env in enumerate(worker["env"] for worker in workers):
        assert (env["PADDLE_LOCAL_RANK"], env["FLAGS_selected_gpus"]) == (str(rank),) * 2
        assert (env["PADDLE_TRAINERS_NUM"], env["PADDLE_LOG_DIR"]) == ("2", str(logs))
        assert env["PADDLE_TRAINER_ENDPOINTS"].split(",")[rank] == env["PADDLE_CURRENT_ENDPOINT"]
        lines = sorted((logs / f"workerlog.{rank}").read_text().splitlines())
        assert lines == [f"output of {rank}", f"warning of {rank}"]
    assert capfd.readouterr().out == "output of 0\n" * 2
    case.doCleanups()
    assert not logs.exists()


def test_a_failure_keeps_the_logs_and_shows_their_end(case):
    with pytest.raises(RuntimeError, match=r"(?s)^test failed!.*workerlog.1:.*output of 1.*no such label"):
        case.check_with_place("worker.py fail", need_envs=TWO_GPUS)
    logs = Path(case.temp_dir.name)
    case.doCleanups()
    del case.temp_dir
    gc.collect()
    assert "KeyError: 'no such label'" in (logs / "workerlog.1").read_text()


@pytest.mark.slow
def test_the_time_limit_stops_the_job(case, tmp_path):
    assert case._time_limit == 240
    case._time_limit = 4
    with pytest.raises(subprocess.TimeoutExpired, match=r"(?s)timed out after 4 seconds.*output of 0"):
        case.check_with_place("worker.py wait", need_envs=TWO_GPUS)
    assert [alive(worker["pid"]) for worker in seen(tmp_path)] == [False, False]


@pytest.mark.parametrize(
    ("file", "env", "named"),
    [
        ("missing.py", {}, "no script 'missing.py'"),
        ("worker.py", {"PADDLE_NNODES": "two"}, "PADDLE_NNODES"),
        ("worker.py", {"PADDLE_NNODES": "2"}, "PADDLE_MASTER"),
        ("worker.py", {"PADDLE_NNODES": "2", "PADDLE_MASTER": "etcd://localhost:2379"}, "etcd"),
    ],
)
def test_a_bad_request_is_named(case, file, env, named):
    with pytest.raises(RuntimeError, match=f"^test failed! .*{named}"):
        case.check_with_place(file, need_envs=env)


def test_a_runner_must_define_check_pass():
    with pytest.raises(NotImplementedError):
        paddle.runtime_main(paddle.TestCollectiveAPIRunnerBase)
