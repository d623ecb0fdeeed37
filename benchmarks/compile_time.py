"""How long the compiler takes, how that grows, and how tightly it packs memory."""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

import opbridge
from harness import compare, print_machine, print_table
from opbridge import _native
from opbridge._compiler.backend import _compile
from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Roles

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from compiled_graphs import large_cases, small_cases
from llama import PYTORCH, Llama, batches


def models() -> dict[str, tuple[Callable[..., Any], Sequence[Tensor]]]:
    cases = [small_cases()[3], large_cases()[0]]
    listed = {
        case.name: (case.model, [torch.randn(shape) for shape in case.shapes]) for case in cases
    }
    return {**listed, "The demo, forward": (Llama(PYTORCH), next(batches()))}


def time_one_compiler(name: str) -> None:
    """Prints the seconds that each traced model took to compile. The first graph is not counted."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def timed(compiler: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = compiler(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return run

    def inductor(module: fx.GraphModule, inputs: Any) -> Any:
        return compile_fx(module, inputs, inner_compile=timed(compile_fx_inner))

    compiler = partial(_compile, name="timed", default_dtype=torch.float32, cuda_graph=False)
    ours = aot_autograd(fw_compiler=timed(compiler), decompositions=decompositions())
    for model, inputs in [(lambda x: x.exp().sum(), [torch.ones(99)]), *models().values()]:
        seconds: list[float] = []
        with torch.no_grad():
            compiled = torch.compile(model, backend=ours if name == "opbridge" else inductor)
            torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
        print(sum(seconds))


def cold_seconds(compiler: str) -> list[float]:
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"OPBRIDGE_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
            command = [sys.executable, __file__, compiler]
            output = subprocess.check_output(command, env=os.environ | caches)
            runs.append([float(word) for word in output.split()[1:]])
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def long_graph(nodes: int) -> str:
    """Blocks of ten nodes. Each reads a random earlier one too, so that many values stay live."""
    rng = random.Random(0)

    def function(x: Tensor, w: Tensor) -> Tensor:
        earlier = [x]
        for _ in range(nodes // 10):
            y = (earlier[-1] * 2 + rng.choice(earlier)).tanh().cumsum(0)
            y = y - y.mean(1, keepdim=True)
            earlier.append(((y @ w).relu() + 1) * y)
        return earlier[-1]

    graph = make_fx(function, tracing_mode="fake")(torch.ones(8, 16), torch.ones(16, 16)).graph
    importer = Importer(Roles(graph), "long")
    importer.add_nodes(graph.nodes)
    return json.dumps(importer.describe(graph.output_node().all_input_nodes))


def arena_row(name: str, model: Callable[..., Any], inputs: Sequence[Tensor]) -> list[object]:
    found = re.search(
        r"arena of (\d+) bytes \((\d+) live", opbridge.compile(model, inputs).explain()
    )
    assert found is not None
    arena, live = map(int, found.groups())
    return [name, arena, live, arena / live if live else 1.0]


def main() -> None:
    print_machine()
    cold = zip(models(), cold_seconds("opbridge"), cold_seconds("inductor"), strict=True)
    print_table(
        "Cold compile, tracing aside (s)",
        ["Graph", "opbridge", "Inductor", "Speed-up"],
        ([name, ours, theirs, theirs / ours] for name, ours, theirs in cold),
    )
    texts = {nodes: long_graph(nodes) for nodes in (2_000, 20_000)}
    works = {
        str(n): lambda text=text: _native.compile_graph(text, [], None) for n, text in texts.items()
    }
    short, long = compare(works, rounds=5).values()
    print_table(
        "Reading, all passes, code generation and planning, with the kernels cached (ms)",
        ["2,000 nodes", "20,000 nodes", "Ratio"],
        [[short * 1e3, long * 1e3, long / short]],
    )
    deep = small_cases()[2]
    graphs: dict[str, Any] = {deep.name: (deep.model, [torch.randn(deep.shapes[0])]), **models()}
    print_table(
        "Arena (bytes)",
        ["Graph", "Arena", "Peak of live bytes", "Ratio"],
        (arena_row(name, *graph) for name, graph in graphs.items()),
    )


if __name__ == "__main__":
    time_one_compiler(sys.argv[1]) if sys.argv[1:] else main()
