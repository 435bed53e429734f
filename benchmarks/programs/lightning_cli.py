"""Fits Lightning's demonstration model through LightningCLI. Lightning reads a rank's variables at import."""

import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

LEARNING_RATE = 0.01


class Model(BoringModel):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


if __name__ == "__main__":
    cli = LightningCLI(Model, BoringDataModule, seed_everything_default=0, save_config_callback=None)
    print(f"result {cli.trainer.global_rank} {cli.model.layer.weight.abs().sum().item()};")
