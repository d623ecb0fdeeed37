"""Saves a model that uses an opbridge op, as a bundle and as an AOTInductor package."""

from pathlib import Path

import torch
from torch import Tensor, nn

import opbridge


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mine.softplus(self.gain * x)
        return y + 1


def main() -> None:
    opbridge.load_source(Path(__file__).parents[1] / "softplus/softplus.cpp", namespace="mine")
    model, example = Model(), (torch.zeros(3),)
    opbridge.compile(model, example).save("model.opb")
    program = torch.export.export(model, example)
    torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")


if __name__ == "__main__":
    main()
