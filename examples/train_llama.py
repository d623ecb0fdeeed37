"""Trains one model on Python's reference manual, in plain PyTorch and with opbridge's ops."""

import argparse
import statistics
import time

from tqdm import trange

from llama import OPBRIDGE, PYTORCH, trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    trainers = {"PyTorch": trainer(PYTORCH), "opbridge": trainer(OPBRIDGE)}
    losses: dict[str, list[float]] = {name: [] for name in trainers}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    # The two take turns, so that whatever else the machine is doing slows both alike.
    for _ in (progress := trange(steps, desc="training", unit="step")):
        for name, step in trainers.items():
            start = time.perf_counter()
            losses[name].append(step())
            seconds[name].append(time.perf_counter() - start)
        progress.set_postfix({name: f"{curve[-1]:.3f}" for name, curve in losses.items()})

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{'':10}{'first loss':>12}{'last loss':>12}{'ms a step':>12}")
    for name, curve in losses.items():
        print(f"{name:10}{curve[0]:12.4f}{curve[-1]:12.4f}{medians[name] * 1e3:12.1f}")
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    print(f"opbridge runs at {medians['PyTorch'] / medians['opbridge']:.2f}x PyTorch's speed.")
    print(f"The loss curves differ by at most {gap:.1e}.")


if __name__ == "__main__":
    main()
