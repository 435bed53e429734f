"""An ESPnet task that fits a line. Its flags, loader, group, trainer and checkpoints are ESPnet's own."""

import sys
from unittest import mock

# ESPnet imports these for audio, which this task has none of. No torchaudio fits the CPU build of torch.
sys.modules.update({name: mock.MagicMock() for name in ("librosa", "numba", "torchaudio")})
sys.modules["transformers"] = None  # which is optional, and slow to import

import torch  # noqa: E402
from espnet2.tasks.abs_task import AbsTask  # noqa: E402
from espnet2.train.abs_espnet_model import AbsESPnetModel  # noqa: E402


class Line(AbsESPnetModel):
    def __init__(self, culprit):
        super().__init__()
        self.layer, self.culprit = torch.nn.Linear(1, 1), culprit

    def forward(self, x, **_):
        if torch.distributed.get_rank() == self.culprit:
            raise KeyError("no such label")
        loss = (self.layer(x) - 2 * x).square().mean()
        return loss, {"loss": loss.detach()[None]}, torch.tensor([len(x)])

    def collect_feats(self, **_):
        return {}


class LineTask(AbsTask):
    @classmethod
    def add_task_arguments(cls, parser):
        parser.add_argument("--culprit", type=int)

    @classmethod
    def build_collate_fn(cls, args, train):
        return torch.utils.data.default_collate

    @classmethod
    def build_preprocess_fn(cls, args, train):
        return None

    @classmethod
    def required_data_names(cls, train=True, inference=False):
        return ("x",)

    @classmethod
    def optional_data_names(cls, train=True, inference=False):
        return ()

    @classmethod
    def build_model(cls, args):
        cls.model = Line(args.culprit)
        return cls.model


LineTask.main()
place = f"{torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
print(f"{place} has the slope {LineTask.model.layer.weight.item()!r}")
torch.distributed.destroy_process_group()
