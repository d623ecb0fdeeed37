"""A module that is written as a function, and an input for it."""

import torch
from torch import nn


class Holder(nn.Module):
    """Runs `step(self, x)`, with the given buffers."""

    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.step(self, x)


def dense():
    return torch.arange(12.0).view(4, 3)
