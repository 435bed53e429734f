"""The real launch code of Accelerate, torchtune and Lightning on the adapters, and a step of DeepSpeed."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.running import ROOT

pytestmark = pytest.mark.timeout(400)

DEADLINE = 380
SWITCHED = ("-m", "rankrun.compat")
# Only this path of `accelerate launch` starts several processes. The scripts ask for the CPU themselves.
ACCELERATE = (*SWITCHED, "accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--log_dir", "logs")


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("HF_HOME", "TRITON_CACHE_DIR"):  # with no configuration of the user's
        monkeypatch.setenv(name, str(tmp_path / "cache"))


@pytest.fixture
def _apart(monkeypatch):
    """Adds the packages of launchers.txt."""
    folder = Path(sys.prefix, "launchers")
    assert folder.is_dir(), "`make integration` installs these"
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)


def results(run):
    return [line for line in run.ok().lines if line.startswith("result")]


def test_accelerate_launch(cli, port):
    words = ("--main_process_port", port, "--tee", 1, ROOT / "examples/hf_accelerate.py")
    run = cli.python(*ACCELERATE, *words, timeout=DEADLINE).ok()
    assert "[default0]:result on 2 ranks: " in run.stdout
    assert "torch" in cli.report()["start"]["preloaded"]


def test_accelerate_launch_restarts_and_gets_the_true_cause(cli):
    script = cli.write("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        assert dist.get_rank() == 0, "bad batch"
        dist.barrier()
    """)
    words = ("--main_process_port", 0, "--max_restarts", 1, "--quiet", script)
    run = cli.python(*ACCELERATE, *words, timeout=DEADLINE)
    assert (run.returncode, len(cli.report()["attempts"])) == (1, 1), run  # the earlier ones
    summary = run.stderr.partition("Root Cause (first observed failure)")[2]
    assert "rank      : 1 " in summary and "AssertionError: bad batch" in summary


def test_accelerates_notebook_launcher(cli, port):
    cell = f"""if True:
        import torch.distributed.launcher.api, rankrun.compat.torchrun
        torch.distributed.launcher.api.elastic_launch = rankrun.compat.torchrun.elastic_launch

        import os, torch
        from accelerate import Accelerator, notebook_launcher

        def train(scale):
            accelerator = Accelerator(cpu=True)
            total = accelerator.reduce(torch.tensor(scale * (accelerator.process_index + 1)), "sum")
            print("result", total.item(), "RANKRUN_RUN_ID" in os.environ)
            accelerator.end_training()

        notebook_launcher(train, (10,), num_processes=2, use_port="{port}")
    """
    assert results(cli.python("-c", cell, timeout=DEADLINE)) == ["result 30 True"] * 2


@pytest.mark.usefixtures("_apart")
def test_tune_run(cli):
    recipe = """
        import torch, torch.distributed as dist
        from torchtune import config

        @config.parse
        def main(cfg):
            dist.init_process_group("gloo")
            total = torch.tensor(cfg.scale * (dist.get_rank() + cfg.first))
            dist.all_reduce(total)
            print("result", total.item())

        main()
    """
    words = ("--nproc_per_node", 2, "--log-dir", "logs", cli.write(recipe, "recipe.py"))
    words += ("--config", cli.write("{scale: 1, first: 1}", "config.yaml"), "scale=10")
    assert results(cli.python(*SWITCHED, "tune", "run", *words, timeout=DEADLINE)) == ["result 30"] * 2
    assert "torch" in cli.report()["start"]["preloaded"]


def test_lightning_under_the_torchrun_adapter(cli):
    words = ("-m", "rankrun.compat.torchrun", "--nproc-per-node", 2, ROOT / "examples/lightning_fit.py")
    [result] = results(cli.python(*words, timeout=DEADLINE))
    assert result.startswith("result on 2 ranks: ")


def test_lightnings_ddp_spawn(cli):
    script = cli.write("""
        import sys, lightning, torch

        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                print("result of rank", self.global_rank, "rankrun._rank.main" in sys.modules)
                return self.weight * batch.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=1)

        if __name__ == "__main__":
            model, data = Line(), torch.utils.data.DataLoader([1.0, 2.0])
            trainer = lightning.Trainer(
                accelerator="cpu", strategy="ddp_spawn", devices=2, max_epochs=1, barebones=True
            )
            trainer.fit(model, data)
            print("result", model.weight.item())
    """)
    found = results(cli.python(*SWITCHED, script, timeout=DEADLINE))
    assert found == ["result -1.5", "result of rank 0 True", "result of rank 1 True"]


@pytest.mark.usefixtures("_apart")
def test_a_step_of_deepspeed_with_zero(cli):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": {"stage": 2}}
    cli.write(json.dumps(config | {"zero_allow_untested_optimizer": True}), "config.json")
    script = cli.write("""
        import argparse, deepspeed, torch

        # Its all-reduce in shared memory takes over a minute to compile. gloo does the work without it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
        parser.add_argument("--local_rank", type=int)
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        engine, *_ = deepspeed.initialize(parser.parse_args(), model, torch.optim.SGD(model.parameters(), 1))
        engine.backward(engine(torch.tensor([[engine.global_rank + 1.0]])).sum())
        engine.step()
        print("result", model.weight.item())
    """)
    words = (script, "--local_rank=${local_rank}", "--deepspeed_config", "config.json")
    run = cli.run("-n", 2, "--framework", "deepspeed", *words, timeout=DEADLINE)
    assert results(run) == ["result -1.5"] * 2  # the mean of the two ranks' gradients
