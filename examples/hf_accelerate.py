"""Recovers the weights of a linear map with Accelerate, which gives each rank its share of the data.

rankrun -n 2 examples/hf_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

TRUE_WEIGHTS = torch.tensor([[2.0, -3.0, 0.5]])


def main():
    accelerator = Accelerator(cpu=True)  # without GPUs, it joins the other ranks only when told this
    torch.manual_seed(0)
    inputs = torch.randn(512, 3)
    loader = DataLoader(TensorDataset(inputs, inputs @ TRUE_WEIGHTS.T), batch_size=8)
    model = torch.nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for _ in range(2):
        for batch, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(batch), targets))
            optimizer.step()

    weights = accelerator.gather(accelerator.unwrap_model(model).weight.detach())
    assert (weights == weights[0]).all(), "the ranks' models differ"
    assert torch.allclose(weights, TRUE_WEIGHTS, atol=0.1)
    accelerator.print(f"result on {len(weights)} ranks: weights {weights[0].tolist()}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
