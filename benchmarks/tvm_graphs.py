"""TVM's exports, run by opbridge and by TVM's graph executor; and the cost of loading a graph.

TVM_PYTHON=... python benchmarks/tvm_graphs.py [--exports FOLDER]
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch

import opbridge
from harness import print_machine, print_table

HERE = Path(__file__).parent
ROUNDS = 21


def write_chain(path: Path, length: int) -> Path:
    """A graph that adds 1 to one number, `length` times."""
    attrs = {"func_name": "increment", "num_inputs": "1", "num_outputs": "1", "flatten_data": "0"}
    nodes = [
        {"op": "tvm_op", "name": f"increment_{at}", "attrs": attrs, "inputs": [[at, 0, 0]]}
        for at in range(length)
    ]
    graph = {
        "nodes": [{"op": "null", "name": "x", "inputs": []}, *nodes],
        "arg_nodes": [0],
        "heads": [[length, 0, 0]],
        "node_row_ptr": [*range(length + 2)],
        "attrs": {
            "shape": ["list_shape", [[1]] * (length + 1)],
            "dltype": ["list_str", ["float32"] * (length + 1)],
            "storage_id": ["list_int", [0, *(1 + at % 2 for at in range(length))]],
        },
    }
    path.write_text(json.dumps(graph))
    return path


def race(library: Path, graph: Path | None, scratch: Path) -> list[float]:
    """Median seconds per call: ours, then TVM's two ways. The two processes take turns."""
    net = opbridge.load_graph(graph, module=library) if graph else opbridge.load_graph(library)
    inputs, outputs = library.with_suffix(".inputs.npz"), scratch / "output.npy"
    [x] = map(torch.tensor, np.load(inputs).values())
    command = [
        os.environ["TVM_PYTHON"],
        HERE / "tvm_peer.py",
        library,
        graph or "",
        inputs,
        outputs,
    ]
    environment = os.environ | {"TVM_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [*map(str, command)], env=environment, stdin=-1, stdout=-1, text=True, bufsize=1
    ) as peer:
        assert peer.stdin is not None
        assert peer.stdout is not None
        peer.stdout.readline()
        assert np.array_equal(net(x).numpy(), np.load(outputs))
        timer = timeit.Timer("net(x)", globals={"net": net, "x": x})
        calls = max(2, round(0.01 / min(timer.repeat(repeat=10, number=1))))
        rounds = []
        for _ in range(ROUNDS):
            time.sleep(0.2)  # Each side's idle threads spin for a while.
            net(x)
            ours = timer.timeit(calls) / calls
            time.sleep(0.2)
            print(calls, file=peer.stdin)
            rounds.append([ours, *map(float, peer.stdout.readline().split())])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def load_cost(graph: Path, module: Path) -> tuple[float, float]:
    """The median seconds to load or refuse the graph, and the most memory that took, in MB."""

    def load() -> None:
        with contextlib.suppress(RuntimeError):
            opbridge.load_graph(graph, module=module)

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    load()
    peak = megabytes("VmHWM") - before
    return statistics.median(timeit.repeat(load, number=1, repeat=5)), peak


def main(exports: Path, scratch: Path) -> None:
    missing = [n for n in ("small", "resnet18", "increment") if not (exports / f"{n}.so").exists()]
    script = HERE.parent / "tests/tvm/export_models.py"
    subprocess.run([os.environ["TVM_PYTHON"], script, exports, *missing], check=True)
    increment = exports / "increment.so"
    print_machine()

    races = {
        "8 x (dense 64, tanh)": (exports / "small.so", None),
        "ResNet-18": (exports / "resnet18.so", None),
        "1 trivial node": (increment, write_chain(scratch / "1.json", 1)),
        "1,000 trivial nodes": (increment, write_chain(scratch / "1000.json", 1000)),
    }
    times = {name: race(*files, scratch) for name, files in races.items()}
    print_table(
        "One call from Python (µs)",
        ["Graph", "opbridge", "TVM, its own arrays", "TVM, NumPy arrays"],
        [(name, *(1e6 * seconds for seconds in row)) for name, row in times.items()],
    )

    rows = []
    for length in (1000, 10_000, 100_000):
        graph = write_chain(scratch / "chain.json", length)
        assert opbridge.load_graph(graph, module=increment)(torch.zeros(1)) == length
        seconds, peak = load_cost(graph, increment)
        graph.write_text(graph.read_text()[:-1])
        rows.append((length, 1e3 * seconds, peak, 1e3 * load_cost(graph, increment)[0]))
    print_table("Loading", ["Nodes", "ms", "Peak MB", "ms to refuse it, one byte short"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=Path, help="keeps the exports for the next run")
    options = parser.parse_args()
    if "TVM_PYTHON" not in os.environ:
        sys.exit("Set TVM_PYTHON to a Python that has TVM 0.19 or earlier.")
    with tempfile.TemporaryDirectory() as folder:
        main(options.exports or Path(folder), Path(folder))
