"""Times contestants side by side, and prints tables."""

import argparse
import ctypes
import gc
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

Work = Callable[[], object]
Name = TypeVar("Name")


def pin_allocator() -> None:
    """Stop glibc from returning large buffers to the system, whose page faults swamp the work."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def _seconds_per_call(work: Work, calls: int, synchronize: Work) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    return (time.perf_counter() - start) / calls


def compare(
    contestants: Mapping[Name, Work],
    *,
    rounds: int = 15,
    round_seconds: float = 0.02,
    synchronize: Work = lambda: None,
    rest: Work = lambda: None,
) -> dict[Name, float]:
    """The median seconds per call of each. They take turns, so that drift reaches all alike.

    ``rest`` comes before each turn, and can wait until the last one's threads stop spinning.
    """
    calls, is_slow = {}, {}
    for name, work in contestants.items():
        work()
        estimate = _seconds_per_call(work, 1, synchronize)
        is_slow[name] = estimate > 0.5
        if not is_slow[name]:
            estimate = _seconds_per_call(work, 3, synchronize)
        calls[name] = max(1, round(round_seconds / estimate))
    samples: dict[Name, list[float]] = {name: [] for name in contestants}
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name, work in contestants.items():
                rest()
                if not is_slow[name]:
                    work()  # Takes the caches back from the contestant before.
                samples[name].append(_seconds_per_call(work, calls[name], synchronize))
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(work: Work, device: str = "cpu") -> int:
    """The most that PyTorch's allocator held at once during ``work``, above what it held before."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.profiler is not None
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes: list[int] = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


def synchronizer(device: str) -> Work:
    return torch.cuda.synchronize if device == "cuda" else lambda: None


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown. Floats get three significant digits."""

    def cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"

    print(f"\n### {title}\n")
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """A script's ``main``. ``--only`` names one of its parts."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    only = parser.parse_args().only
    pin_allocator()
    print_machine()
    for part in parts:
        if only in (None, part.__name__):
            part()


def print_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    parts = [
        next(names, platform.machine()),
        torch.backends.cpu.get_cpu_capability(),
        f"{torch.get_num_threads()} threads",
        f"PyTorch {torch.__version__}",
        f"Python {platform.python_version()}",
    ]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    print(", ".join(parts))
