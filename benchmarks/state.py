"""Graphs that write in place or call a user's kernel: one row, and one step."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import opbridge
from harness import Work, compare, print_table, run_parts

KERNEL = """
#include <opbridge/kernel.h>
using opbridge::In, opbridge::Out;
void mul(In<float, 1> a, In<float, 1> b, Out<float, 1> c) {
  for (int64_t i = 0; i < c.numel(); ++i) c[i] = a[i] * b[i];
}
OPBRIDGE_EXPORT(mul, "(a: T[...], b: T[...]) -> (c: T[...])");
"""


class Rows(nn.Module):
    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(8192, 1024))

    def forward(self, row: Tensor, position: Tensor) -> None:
        self.rows.index_copy_(0, position, row)


def one_row() -> None:
    inputs = torch.randn(1, 1024), torch.tensor([77])
    models = {name: Rows() for name in ("eager", "opbridge.compile", "backend", "Inductor")}
    steps: dict[str, Any] = {
        "eager": models["eager"],
        "opbridge.compile": opbridge.compile(models["opbridge.compile"], inputs),
        "backend": torch.compile(models["backend"], backend="opbridge"),
        "Inductor": torch.compile(models["Inductor"]),
    }
    for name, step in steps.items():
        step(*inputs)
        assert torch.equal(models[name].rows, models["eager"].rows)
    times = compare({name: partial(step, *inputs) for name, step in steps.items()})
    rows = ([name, seconds * 1e6] for name, seconds in times.items())
    print_table("One row written into a 32 MB buffer", ["Entry", "Time (us)"], rows)


def kernel_step() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mul.cpp").write_text(KERNEL)
        mul = opbridge.load_source(Path(folder, "mul.cpp"), namespace="state_benchmark").mul

    def chain(length: int, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(length):
            x = mul(x, y)
        return x

    x, y = torch.randn(8), torch.ones(8)
    work: dict[str, Work] = {"torch.mul": partial(torch.mul, x, y)}
    for length in (1, 101):
        net = opbridge.compile(partial(chain, length), (x, y))
        assert torch.equal(net(x, y), x)
        work[str(length)] = partial(net, x, y)
    times = compare(work)
    step = (times["101"] - times["1"]) / 100
    print_table(
        "A user's kernel on 8 elements, as the difference between chains of 101 and of 1",
        ["A step (ns)", "torch.mul (ns)", "Share"],
        [[step * 1e9, times["torch.mul"] * 1e9, step / times["torch.mul"]]],
    )


if __name__ == "__main__":
    with torch.no_grad():
        run_parts(__doc__, one_row, kernel_step)
