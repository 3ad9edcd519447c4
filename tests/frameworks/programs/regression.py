"""The small training problem that the PyTorch programs share."""

import numpy as np
import probe
import torch
from torch import nn


class Samples(torch.utils.data.Dataset):
    """Each is made with a matrix product in NumPy. Loader workers report themselves under `name`."""

    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 64

    def __getitem__(self, index):
        chance = np.random.default_rng(index)
        sample = (chance.random((16, 128)) @ chance.random((128, 128))).mean(1, dtype=np.float32) / 32
        if torch.utils.data.get_worker_info() and self.name:
            probe.report(self.name)
            self.name = None
        return torch.from_numpy(sample), torch.tensor([sample.sum()])


def loader(rank):
    return torch.utils.data.DataLoader(Samples(f"loader {rank}"), 16, num_workers=1, persistent_workers=True)


def network():
    """Wide enough for PyTorch to spread its operations over threads."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 4096), nn.Tanh(), nn.Linear(4096, 1))


def train(model, batches, backward=torch.Tensor.backward):
    """Returns each step's loss."""
    losses = []
    for inputs, targets in batches:
        loss = nn.functional.mse_loss(model(inputs), targets)
        backward(loss)
        descend(model)
        model.zero_grad()
        losses.append(loss.item())
    return losses


def descend(model):
    """A step of SGD without torch.optim, whose first use imports TorchDynamo and takes seconds."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 1e-4 * parameter.grad


def train_alone():
    return train(network(), torch.utils.data.DataLoader(Samples(None), 16))
