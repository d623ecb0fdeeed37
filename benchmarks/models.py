"""Whole models in float32: opbridge with freeze=True against four other runtimes.

Each contestant has a process of its own, so its peak memory is its own too. They take turns, and
those whose turn it is not are stopped, so that no runtime's spinning threads slow the next.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch

import harness
import model_zoo
import opbridge

MODELS = ("resnet18", "resnet50", "mobilenet", "minilm", "distilbert", "vit")
PEERS = ("eager", "Inductor", "ONNX Runtime", "OpenVINO")

PEAK_SOURCE = """
#include <opbridge/kernel.h>
#include <opbridge/simd.h>

namespace simd = opbridge::simd;

void multiply_add(opbridge::Context context, opbridge::In<float, 1> x, int64_t rounds,
                  opbridge::Out<float, 1> counts) {
  context.parallel_for(x.numel(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto small = simd::splat(x.data()[task]);
      simd::Vec<float> sums[12];
      for (int i = 0; i < 12; ++i) sums[i] = small * float(i);
      for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
        for (auto& sum : sums) sum = simd::fma(small, small, sum);
      }
      float total = 12 * simd::kLanes<float>;
      for (const auto& sum : sums) total += simd::reduce_sum(sum);
      counts.data()[task] = total;
    }
  });
}
OPBRIDGE_EXPORT(multiply_add, "(x: float32[N], rounds: int) -> (counts: float32[N])");
"""


def peak_multiply_adds(folder: Path) -> float:
    """Each second, on all threads, with every operand in a register."""
    (folder / "peak.cpp").write_text(PEAK_SOURCE)
    kernel = opbridge.load_source(folder / "peak.cpp", namespace="peak").multiply_add
    zeros, rounds, rates = torch.zeros(torch.get_num_threads()), 2_000_000, []
    for _ in range(20):
        start = time.perf_counter()
        count = float(kernel(zeros, rounds).sum()) * rounds
        rates.append(count / (time.perf_counter() - start))
    return max(rates)


class Worker:
    """A process that runs benchmarks/model_worker.py."""

    def __init__(self, contestant: str, model: str, batch: int, folder: Path) -> None:
        self._name = f"{contestant} on {model}"
        script = Path(__file__).with_name("model_worker.py")
        arguments = [contestant, model, batch, torch.get_num_threads(), folder]
        self._process = subprocess.Popen(
            [sys.executable, script, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, question: str) -> Any:
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        process.send_signal(signal.SIGCONT)
        print(question, file=process.stdin, flush=True)
        answer = process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self._name} failed; its error is above.")
        process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@dataclass
class Result:
    seconds: float
    error: float
    #: The peak resident memory, and the part of it that importing the runtime had taken.
    peak_megabytes: float
    import_megabytes: float


def measure(model: str, batch: int, options: argparse.Namespace) -> dict[str, Result]:
    with ExitStack() as stack:
        workers = {}
        for name in options.contestants:
            workers[name] = Worker(name, model, batch, options.folder)
            stack.callback(workers[name].close)
        errors = {name: worker.ask("error") for name, worker in workers.items()}
        if not all(error <= model_zoo.TOLERANCE for error in errors.values()):
            raise RuntimeError(f"{model}: the errors against eager are {errors}.")
        rounds = [[w.ask("seconds") for w in workers.values()] for _ in range(options.rounds)]
        medians = map(median, zip(*rounds, strict=True))
        return {
            name: Result(seconds, errors[name], *worker.ask("memory"))
            for (name, worker), seconds in zip(workers.items(), medians, strict=True)
        }


def report(results: dict[tuple[str, int], dict[str, Result]], options: argparse.Namespace) -> None:
    peak = peak_multiply_adds(options.folder)
    times, memory, leads = [], [], []
    for (model, batch), row in results.items():
        ours, *peers = row.values()
        work = float(np.load(options.folder / f"{model}-{batch}.npz")["multiply_adds"])
        leads.append(min(peer.seconds for peer in peers) / ours.seconds)
        share = f"{work / ours.seconds / peak:.0%}"
        milliseconds = [1e3 * result.seconds for result in row.values()]
        times.append([model, batch, *milliseconds, leads[-1], share, f"{ours.error:.0e}"])
        memory.append(
            [model, batch]
            + [
                f"{r.peak_megabytes - r.import_megabytes:.0f} + {r.import_megabytes:.0f}"
                for r in row.values()
            ]
        )
    header = ["Model", "Batch", *options.contestants]
    harness.print_table("Milliseconds", [*header, "Lead", "Share of peak", "Error"], times)
    print(f"\nThe lead over the fastest peer has a geometric mean of {geometric_mean(leads):.2f}.")
    print(f"The measured peak is {2e-9 * peak:.0f} GFLOP/s.")
    harness.print_table("Peak megabytes, as the model's + the imports'", header, memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", type=Path, help="keeps the exported models for the next run")
    options = parser.parse_args()
    options.contestants = ["opbridge", *options.peers]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    harness.print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(parents=True, exist_ok=True)
        results = {}
        for model in options.models:
            model_zoo.export(model, options.batches, options.folder)
            for batch in options.batches:
                results[model, batch] = measure(model, batch, options)
        report(results, options)


if __name__ == "__main__":
    main()
