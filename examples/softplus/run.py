"""Builds softplus.cpp, and uses it as any other PyTorch op."""

from pathlib import Path

import torch

import opbridge

lib = opbridge.load_source(Path(__file__).with_name("softplus.cpp"), namespace="mine")

x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
torch.testing.assert_close(lib.softplus(x.t()), torch.nn.functional.softplus(x.t()))
torch.testing.assert_close(torch.vmap(torch.func.grad(lib.softplus))(x[0]), x[0].sigmoid())
print(lib.softplus, "passes gradcheck:", torch.autograd.gradcheck(lib.softplus, [x]))
