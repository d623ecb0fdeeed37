"""A module that is written as a function, and an input for it."""

import torch
from torch import nn


class Holder(nn.Module):
    """Runs `step(self, *inputs)`, with the given buffers and parameters."""

    def __init__(self, step, **tensors):
        super().__init__()
        self.step = step
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.step(self, *inputs)


def dense():
    return torch.arange(12.0).view(4, 3)
