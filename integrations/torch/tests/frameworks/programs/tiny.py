"""A model and its data. The programs train with SGD, since Adam would hide gradients of the wrong scale."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 3


def classifier(rank):
    """Each rank starts from other weights, so the ranks agree only if rank 0's are broadcast."""
    torch.manual_seed(rank)
    return nn.Sequential(nn.Linear(8, 17), nn.Tanh(), nn.Linear(17, CLASSES))


def samples(count):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs[:, :CLASSES].argmax(dim=1))
