"""Checks the CUDA that is generated for a traced graph, with no GPU."""

import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from opbridge import _native
from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Role, Roles

needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch brings no NVRTC")


def _list_kernels(traced, values):
    """Also gives the traced node behind each of the graph's values."""
    roles = Roles(traced.graph)
    importer = Importer(roles, "test")
    importer.add_nodes(traced.graph.nodes)
    readers = [node for node, role in roles.items() if role is Role.FOREIGN]
    roots = dict.fromkeys(roles.root(x) for node in readers for x in node.all_input_nodes)
    outputs = [importer._ids[root] for root in roots if roles[root] is Role.NATIVE]
    graph = json.dumps(importer._graph | {"device": "cuda", "outputs": outputs})
    listing = _native.list_cuda_kernels(graph, [values[node].shape for node in importer.inputs])
    return json.loads(listing), {number: node for node, number in importer._ids.items()}


def _build_for_the_cpu(source, symbols):
    bodies = (f'extern "C" void run_{name}() {{ call(fused::{name}); }}\n' for name in symbols)
    header = Path(__file__).with_suffix(".cuh")
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        flags = ["-std=c++20", "-w", "-fwrapv", "-shared", "-fPIC", "-include", header]
        command = ["c++", *flags, "-x", "c++", "-", "-o", file.name]
        subprocess.run(command, input=source + "".join(bodies), text=True, check=True)
        return ctypes.CDLL(file.name)


def _run(library, kernel, operands, like):
    results = [torch.empty_strided(y.shape, y.stride(), dtype=y.dtype).fill_(77) for y in like]
    workspace = torch.full([kernel["workspace_bytes"]], 255, dtype=torch.uint8)
    fixed = [x.data_ptr() for x in (*operands, *results)] + kernel["sizes"]
    for phase, grid in enumerate(kernel["grids"]):
        numbers = [*fixed, workspace.data_ptr(), kernel["shares"], phase]
        library.launch(
            library[f"run_{kernel['symbol']}"],
            (ctypes.c_long * len(numbers))(*numbers),
            (ctypes.c_uint * 4)(*grid),
            "total_along" in kernel["text"],
        )
    return results


class _Recorder(torch.fx.Interpreter):
    """Keeps each value as it was made, though a backward formula may then write to it."""

    def call_function(self, target, args, kwargs):
        if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
            args = (args[0].clone(), *args[1:])
        return super().call_function(target, args, kwargs)


def check_cuda_kernels(traced, inputs, compare):
    """NVRTC compiles each kernel, and the CPU runs it on eager's values. Returns the kernels."""
    eager = _Recorder(traced, garbage_collect_values=False)
    eager.run(*inputs)
    listing, nodes = _list_kernels(traced, eager.env)
    texts = {kernel["symbol"]: kernel["text"] for kernel in listing["kernels"]}
    source = listing["preamble"] + "".join(texts.values())
    assert _native.cuda_image_size(source, 80) > 0
    library = _build_for_the_cpu(source, texts)
    for kernel in listing["kernels"]:
        if nodes.keys() >= set(kernel["results"]):  # The others only copy an output.
            operands, wanted = (
                [eager.env[nodes[number]] for number in kernel[part]]
                for part in ("operands", "results")
            )
            compare(_run(library, kernel, operands, wanted), wanted, kernel["name"])
    return listing["kernels"]
