"""Faults in real jobs."""

import json
import re
import shlex
import sys

import pytest

import rankrun

# Two optimizers take part in each iteration, and a GradScaler skips iteration 2.
TRAINING = """
import signal, sys, torch, rankrun

rank = rankrun.init("gloo").rank
layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in layers]
scaler = torch.amp.GradScaler("cpu", init_scale=1)
if "handle" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("signalled in iteration", iteration)))
for iteration in range(10):
    model.zero_grad()
    is_bad = iteration == 2 or (iteration == 6 and "nan" in sys.argv)
    scaler.scale(model(torch.randn(2) * (torch.nan if is_bad and not rank else 1)).sum()).backward()
    for optimizer in optimizers:
        before = layers[0].bias.tolist()
        try:
            scaler.step(optimizer) if iteration < 4 else optimizer.step()
        except RuntimeError as error:
            print(error, "in", iteration, optimizers.index(optimizer), before == layers[0].bias.tolist())
            optimizer.step()
    scaler.update() if iteration < 4 else None
    if "poll" in sys.argv and rankrun.preempted():
        sys.exit(print("saved after iteration", iteration))
print("finished")
"""
REDUCING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for number in range(1, 6):
    dist.all_reduce(torch.ones(1))
    print("did", number)
"""
CAUGHT = "injected by rankrun: raise:rank=0,step=5 in 6 0 True"


@pytest.fixture
def train(cli):
    """Runs the training with these faults, on ranks that share their imports."""

    def run(*faults, words=(), args=()):
        flags = [f"--inject={fault}" for fault in faults]
        result = cli.run("-n2", "--keep-warm=120", "--log-dir=logs", *flags, *words, script, *args)
        return result, cli.report()

    script = cli.write(TRAINING)
    yield run
    for kept in json.loads(cli.run("ps", "--json").ok().stdout):
        if kept["kind"] == "template":
            cli.run("stop", kept["id"]).ok()


@pytest.mark.slow
@pytest.mark.proof
@pytest.mark.torch
def test_each_kind_fires_at_its_very_step(train):
    result, report = train("raise:rank=0,step=5", "slow:rank=1,step=7,seconds=0.01", args=["nan"])
    assert result.ok().lines == ["finished", "finished", CAUGHT]
    found = {(one["kind"], one["step"], one["where"]) for one in report["findings"]}
    assert {("injected", 5, "script.py:17"), ("injected", 7, "script.py:17")} < found
    assert [one["step"] for one in report["findings"] if one["kind"] == "non_finite"] == [5]
    assert "torch" in report["start"]["preloaded"]

    result, report = train(
        "kill:rank=0,step=3", "kill:rank=1,step=3", words=["--max-restarts=2", "--no-insight"]
    )
    assert result.ok().lines == ["finished"] * 2
    [attempt] = report["attempts"]
    assert "was killed by SIGKILL, injected as kill:rank=" in attempt["causes"][0]["message"]
    assert "optimizer.step()" in attempt["causes"][0]["traceback"] and "dmesg" not in result.stderr

    result, report = train("preempt:rank=1,step=4", words=["--max-restarts=1"], args=["poll"])
    assert (result.returncode, result.lines) == (143, ["saved after iteration 5"] * 2)
    result, report = train("preempt:rank=1,step=4", args=["handle"])
    assert (result.returncode, result.lines) == (143, ["signalled in iteration 5"] * 2)
    assert "rankrun had injected preempt:rank=1,step=4." in report["text"]

    result, report = train("raise:rank=1,collective=8")  # one that DDP begins in C++
    [cause] = report["causes"]
    assert (result.returncode, cause["ranks"]) == (1, [1]) and "backward()" in cause["traceback"]
    assert cause["message"] == "RuntimeError: injected by rankrun: raise:rank=1,collective=8"

    result, report = train("hang:rank=1,collective=8", words=["--hang-timeout=5"])
    assert result.returncode == 124 and "rankrun had injected hang:rank=1,collective=8." in result.stderr
    assert "(collective 8 of the default group)" in result.stderr

    result, report = train("kill:rank=1,step=9", words=["--max-restarts=1"])
    assert (result.returncode, report["status"], report["attempts"]) == (125, "error", [])
    assert "came only as far as step 8, so kill:rank=1,step=9 never fired" in result.stderr


@pytest.mark.slow
@pytest.mark.torch
def test_a_cold_rank_without_insight_counts_alike(cli):
    result = cli.run("--cold", "--no-insight", "--inject=raise:rank=0,step=5", cli.write(TRAINING))
    assert result.ok().lines == ["finished", CAUGHT]


@pytest.mark.exhaustive
@pytest.mark.torch
def test_a_wrapper_that_tries_again_meets_the_fault_once(cli):
    python = shlex.join([sys.executable, cli.write(REDUCING)])
    result = cli.run("--inject=kill:rank=0,collective=3", "--no-python", "sh", "-c", f"{python} || {python}")
    assert re.findall(r"did (\d)", result.ok().stdout) == list("1212345")


@pytest.mark.slow
@pytest.mark.torch
def test_a_fault_on_a_node_that_has_joined(cli, port):
    words = ("--nnodes=2", f"--master-port={port}", "--max-restarts=1", "--inject=kill:rank=1,collective=3")
    nodes = [cli.start(*words, f"--node-rank={node}", cli.write(REDUCING, f"{node}.py")) for node in (0, 1)]
    results = [node.wait().ok() for node in nodes]
    assert re.findall(r"did (\d)", results[1].stdout) == list("1212345")
    assert all("injected as kill:rank=1,collective=3" in result.stderr for result in results)


def test_a_function_that_never_steps_fails_its_call():
    with pytest.raises(rankrun.JobFailed, match=r"rank 1 on \S+ began no step") as caught:
        rankrun.Launcher(2, backend=None, inject="hang:rank=1,step=0").run(int)
    assert [cause.kind for cause in caught.value.report.causes] == ["unfired"]


def test_a_job_without_faults_loads_nothing_for_them(cli):
    show = "print([name for name in sys.modules if 'inject' in name or name.endswith('.faults')])"
    code = f"import sys, rankrun; rankrun.Launcher().run_script({cli.write(f'import sys; {show}')!r}); {show}"
    assert cli.python("-c", code).ok().lines == ["[]", "[]"]


def test_a_fault_is_no_setting(cli):
    cli.write('[tool.rankrun]\ninject = "kill:rank=0,step=1"', "pyproject.toml")
    result = cli.run("-c", "pass")
    assert result.returncode == 2 and "Give --inject on the command line" in result.stderr
