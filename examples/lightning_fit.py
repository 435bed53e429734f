"""Recovers the weights of a linear map with Lightning, which takes rankrun for torchrun.

rankrun -n 2 examples/lightning_fit.py
"""

import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

TRUE_WEIGHTS = torch.tensor([[2.0, -3.0, 0.5]])


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1, bias=False)

    def training_step(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.linear(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    lightning.seed_everything(0)
    inputs = torch.randn(512, 3)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=2,
        barebones=True,
    )
    model = Regression()
    trainer.fit(model, DataLoader(TensorDataset(inputs, inputs @ TRUE_WEIGHTS.T), batch_size=8))

    weights = model.all_gather(model.linear.weight.detach()).reshape(-1, 3)
    assert (weights == weights[0]).all(), "the ranks' models differ"
    assert torch.allclose(weights, TRUE_WEIGHTS, atol=0.1)
    # This flag is fixed when Lightning is imported, which is why each rank imports it for itself.
    announce = lightning.pytorch.utilities.rank_zero_only(print)
    announce(f"result on {len(weights)} ranks: weights {weights[0].tolist()}")


if __name__ == "__main__":
    main()
