"""The adapters run under the real MONAI, ESPnet and fairseq, which `make integration` installs."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
PROJECTS = Path(sys.prefix, "projects")
ENV = {
    "PYTHONPATH": f"{PROGRAMS}/older_dataclasses:{PROJECTS}",
    "PATH": f"{PROJECTS}/bin:{os.environ['PATH']}",
}
DEADLINE = 400

pytestmark = pytest.mark.timeout(DEADLINE + 60)

ESPNET = """
    espnet_train.py --output_dir exp --max_epoch 3
    --train_data_path_and_name_and_type x,x,text_float --valid_data_path_and_name_and_type x,x,text_float
    --train_shape_file x --valid_shape_file x --batch_type unsorted --batch_size 4 --num_workers 0
    --optim sgd --optim_conf lr=0.5 --use_matplotlib false --use_tensorboard false
"""
FAIRSEQ = """
    --cpu --distributed-world-size 2 --ddp-backend legacy_ddp --task dummy_lm --dict-size 32 --dataset-size 16
    --tokens-per-sample 8 --batch-size 2 --arch transformer_lm --decoder-layers 1 --decoder-embed-dim 8
    --decoder-input-dim 8 --decoder-output-dim 8 --decoder-ffn-embed-dim 8 --decoder-attention-heads 1
    --optimizer sgd --lr 0.1 --max-update 3 --disable-validation --num-workers 0 --log-format json
"""


def needs(project):
    return pytest.mark.skipif(not (PROJECTS / project).exists(), reason=f"{project} is not installed")


@needs("monai")
def test_monais_distributed_code(cli):
    shutil.copy(PROGRAMS / "monai_tests.py", cli.folder)
    done = cli.python("-m", "unittest", "monai_tests", env=ENV, timeout=DEADLINE).ok()
    assert re.search(r"Ran 4 tests in .*\n\nOK\n", done.stderr), done


@pytest.fixture
def espnet(cli, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # ESPnet raises at an empty list
    shutil.copy(PROGRAMS / "espnet_train.py", cli.folder)
    cli.write("".join(f"item{index} {(index - 3.5) / 3}\n" for index in range(8)), "x")

    def train(*more):
        launcher = ["-m", "rankrun.compat.espnet", "--ngpu", "0", "--host", "localhost,localhost", "--"]
        return cli.python(*launcher, sys.executable, *ESPNET.split(), *more, env=ENV, timeout=DEADLINE)

    return train


@needs("espnet2")
def test_espnets_trainer_learns_on_two_ranks(cli, espnet):
    espnet().ok()
    slopes = dict(re.findall(r"(\d) of 2 has the slope (\S+)", (cli.folder / "run.log").read_text()))
    assert slopes["0"] == slopes["1"]
    assert float(slopes["0"]) == pytest.approx(2, abs=0.1)
    assert (cli.folder / "exp/3epoch.pth").exists()


@needs("espnet2")
@pytest.mark.exhaustive
def test_espnets_failure_names_its_rank(espnet):
    done = espnet("--culprit", "1")
    assert done.returncode == 1
    assert re.search("(?s)Root cause: rank 1 .*KeyError: 'no such label'", done.stderr), done


@needs("fairseq")
@pytest.mark.parametrize(
    ("program", "flags"),
    [("fairseq-train", ""), (PROJECTS / "fairseq_cli/train.py", "--distributed-init-method file://{}/store")],
    ids=["command", "script"],
)
def test_fairseq_trains_on_two_ranks(cli, program, flags):
    words = [program, *FAIRSEQ.split(), *flags.format(cli.folder).split()]
    done = cli.python("-m", "rankrun.compat", *words, env=ENV, timeout=DEADLINE).ok()
    assert re.search(r'\| INFO \| train \| .*"train_bsz": "4", "train_num_updates": "3"', done.stdout), done
    assert (cli.folder / "checkpoints/checkpoint_last.pt").exists()
