"""Whole models in float32, bfloat16 and int8: opbridge with freeze=True against other runtimes.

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
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

import harness
import model_zoo

MODELS = ("mobilenet", *model_zoo.PRETRAINED)
#: opbridge comes first in each. A peer has its default settings, unless its name says otherwise.
GROUPS = {
    "float32": ("opbridge", "eager", "Inductor", "ONNX Runtime", "OpenVINO float32"),
    "bfloat16": ("opbridge bfloat16", "OpenVINO"),
    "int8": ("opbridge int8", "ONNX Runtime int8", "torchao int8"),
}
CONTESTANTS = [name for names in GROUPS.values() for name in names]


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


Results = dict[tuple[str, int], dict[str, Result]]


def measure(model: str, batch: int, options: argparse.Namespace) -> dict[str, Result]:
    with ExitStack() as stack:
        workers, errors = {}, {}
        for name in options.contestants:
            if name not in GROUPS["int8"] or model in model_zoo.TRANSFORMERS:
                workers[name] = Worker(name, model, batch, options.folder)
                stack.callback(workers[name].close)
        for name, worker in workers.items():
            errors[name] = worker.ask("error")
            if not errors[name] <= (model_zoo.TOLERANCE if name in GROUPS["float32"] else 2):
                raise RuntimeError(f"{model}: {name} has an error of {errors[name]} against eager.")
        rounds = [[w.ask("seconds") for w in workers.values()] for _ in range(options.rounds)]
        medians = map(median, zip(*rounds, strict=True))
        return {
            name: Result(seconds, errors[name], *worker.ask("memory"))
            for (name, worker), seconds in zip(workers.items(), medians, strict=True)
        }


def report_group(title: str, names: list[str], results: Results) -> None:
    rows, leads = [], []
    for (model, batch), row in results.items():
        if len(names) < 2 or names[0] not in row:
            continue
        ours, *peers = (row[name] for name in names)
        leads.append(min(peer.seconds for peer in peers) / ours.seconds)
        cells = [f"{1e3 * each.seconds:.4g}; {each.error:.1e}" for each in (ours, *peers)]
        rows.append([model, batch, *cells, leads[-1]])
    if rows:
        header = ["Model", "Batch", *names, "Speed-up"]
        harness.print_table(f"{title}: milliseconds; error against eager float32", header, rows)
        print(f"\nOver the fastest peer, the geometric mean is {geometric_mean(leads):.2f}.")


def report(results: Results, contestants: list[str]) -> None:
    for title, names in GROUPS.items():
        report_group(title, [name for name in names if name in contestants], results)

    def memory(result: Result | None) -> str:
        if result is None:
            return ""
        imports = result.import_megabytes
        return f"{result.peak_megabytes - imports:.0f} + {imports:.0f}"

    harness.print_table(
        "Peak megabytes, as the model's + the imports'",
        ["Model", "Batch", *contestants],
        (
            [*case, *(memory(row.get(name)) for name in contestants)]
            for case, row in results.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", type=Path, help="keeps the exported models for the next run")
    options = parser.parse_args()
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
        report(results, options.contestants)


if __name__ == "__main__":
    main()
