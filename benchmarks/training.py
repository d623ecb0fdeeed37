"""A training step of the demo's transformer: time and peak memory."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness import compare, peak_bytes, pin_allocator, print_machine, print_table

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from llama import OPBRIDGE, PYTORCH, trainer

Step = Callable[[], float]


def peak_megabytes(make: Callable[[], Step]) -> float:
    """The most that PyTorch's allocator held at once, from a new model's making to its second step.

    So the weights count, and so does any memory that a compiler keeps between steps.
    """
    torch.compiler.reset()

    def two_steps() -> None:
        step = make()
        step()
        step()

    return peak_bytes(two_steps) / 1e6


def compiled(backend: str) -> Any:
    return partial(torch.compile, backend=backend)


def main() -> None:
    pin_allocator()
    print_machine()
    makers: dict[str, Callable[[], Step]] = {
        "eager": partial(trainer, PYTORCH),
        "opbridge's ops": partial(trainer, OPBRIDGE),
        "Inductor": partial(trainer, PYTORCH, compiled("inductor")),
        "opbridge's backend": partial(trainer, PYTORCH, compiled("opbridge")),
    }
    peaks = {name: peak_megabytes(make) for name, make in makers.items()}
    steps = {name: make() for name, make in makers.items()}
    curves = {name: torch.tensor([step() for _ in range(10)]) for name, step in steps.items()}
    for curve in curves.values():
        torch.testing.assert_close(curve, curves["eager"], atol=1e-3, rtol=0)
    times = compare(steps, rounds=15)
    print_table(
        "The demo's training step",
        ["Model", "Time (ms)", "Speed-up", "Peak memory (MB)"],
        ([name, times[name] * 1e3, times["eager"] / times[name], peaks[name]] for name in steps),
    )


if __name__ == "__main__":
    main()
