"""The measurements behind the compiler's two thresholds: threads, and generated matmuls."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.export import Dim

import opbridge
from harness import compare, pin_allocator, print_machine, print_table


def with_threads(count: int, net: Callable[[Tensor], object], x: Tensor) -> None:
    torch.set_num_threads(count)
    for _ in range(20):
        net(x)


def threads() -> None:
    """Below the threshold the two columns agree. Above it, more threads must not lose."""
    most = torch.get_num_threads()
    rows = []
    for name, function in {"x + 1": lambda x: x + 1, "tanh(x)": torch.tanh}.items():
        net = opbridge.compile(lambda x, f=function: f(x), torch.ones(9), [{0: Dim.DYNAMIC}])
        for size in (2**power for power in range(12, 20)):
            x = torch.randn(size)
            torch.testing.assert_close(net(x), function(x))
            times = compare({str(n): partial(with_threads, n, net, x) for n in (1, most)}, rounds=7)
            rows.append([name, size, times["1"] * 1e6 / 20, times[str(most)] * 1e6 / 20])
    print_table("Threads (us)", ["Kernel", "Elements", "1 thread", f"{most} threads"], rows)


def matmuls() -> None:
    """With fusion switched off, the same graph calls the library."""
    rows = []
    shapes = [(1, width) for width in (64, 256, 512, 1024)]
    shapes += [(4, 64), (16, 64), (32, 64), (2, 256), (8, 128)]
    for batch, width in shapes:
        model, x = torch.nn.Linear(width, width), torch.randn(batch, width)
        works = {}
        for name, skipped in {"generated": "", "library": "fuse"}.items():
            os.environ["OPBRIDGE_SKIP_PASSES"] = skipped
            works[name] = partial(opbridge.compile(model, x), x)
            torch.testing.assert_close(works[name](), model(x))
        times = compare(works, rounds=7)
        rows.append(
            [f"{batch} x {width} x {width}", *(seconds * 1e6 for seconds in times.values())]
        )
    print_table("Matmuls (us)", ["Size", "Generated", "Library"], rows)


if __name__ == "__main__":
    pin_allocator()
    print_machine()
    with torch.no_grad():
        threads()
        matmuls()
