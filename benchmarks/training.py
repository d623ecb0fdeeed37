"""A training step of the demo's transformer: time and peak memory."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from harness import compare, pin_allocator, print_machine, print_table

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from llama import OPBRIDGE, PYTORCH, trainer


def peak_megabytes(step: Callable[[], float]) -> float:
    """The most that PyTorch's allocator held during one step, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.profiler is not None
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes: list[int] = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return max(itertools.accumulate(changes)) / 1e6


def main() -> None:
    pin_allocator()
    print_machine()
    steps = {"eager": trainer(PYTORCH), "opbridge's ops": trainer(OPBRIDGE)}
    curves = {name: torch.tensor([step() for _ in range(10)]) for name, step in steps.items()}
    for curve in curves.values():
        torch.testing.assert_close(curve, curves["eager"], atol=1e-3, rtol=0)
    times = compare(steps, rounds=21)
    print_table(
        "The demo's training step",
        ["Model", "Time (ms)", "Speed-up", "Peak memory (MB)"],
        (
            [name, times[name] * 1e3, times["eager"] / times[name], peak_megabytes(step)]
            for name, step in steps.items()
        ),
    )


if __name__ == "__main__":
    main()
