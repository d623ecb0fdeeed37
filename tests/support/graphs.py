"""Writes TVM's files for small graphs over the kernels of tests/graph/modules/packed.c."""

import json
import struct
import subprocess
from pathlib import Path

import pytest
import torch

import opbridge
from support import ROOT, built_module

PACKED = "tests/graph/modules/packed.c"
DATA = ROOT.parent / "shared/data"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"no sample files in {DATA}")


class Graph:
    """Each method returns what it added as [node, output]."""

    def __init__(self):
        self.nodes, self.arguments, self.entries = [], [], {}

    def add(self, node, types):
        self.nodes.append(node)
        references = [(len(self.nodes) - 1, at) for at in range(len(types))]
        for reference, (shape, dtype, pool) in zip(references, types, strict=True):
            self.entries[reference] = (shape, dtype, len(self.entries) if pool is None else pool)
        return references[0] if len(types) == 1 else references

    def argument(self, name, shape):
        self.arguments.append(len(self.nodes))
        return self.add({"op": "null", "name": name, "inputs": []}, [(shape, "float32", None)])

    def call(self, function, *inputs, shape=None, dtypes=("float32",), pool=None):
        attrs = {"func_name": function, "num_outputs": str(len(dtypes))}
        node = {"op": "tvm_op", "name": function, "inputs": inputs, "attrs": attrs}
        shape = self.entries[inputs[0]][0] if shape is None else shape
        return self.add(node, [(shape, dtype, pool) for dtype in dtypes])

    def reshape(self, value, shape):
        return self.call("__nop", value, shape=shape, pool=self.entries[value][2])

    def json(self, *heads, devices=None):
        shapes, dtypes, pools = zip(*self.entries.values(), strict=True)
        attrs = {
            "shape": ["list_shape", shapes],
            "dltype": ["list_str", dtypes],
            "storage_id": ["list_int", pools],
        }
        if devices:
            attrs["device_index"] = ["list_int", devices]
        return json.dumps(
            {"nodes": self.nodes, "arg_nodes": self.arguments, "heads": heads, "attrs": attrs}
        )


def u64(number):
    return struct.pack("<Q", number)


def sized(data):
    return u64(len(data)) + data


def names_bytes(weights):
    return u64(len(weights)) + b"".join(sized(name.encode()) for name in weights)


def tensor_bytes(tensor):
    code = 2 if tensor.is_floating_point() else 0
    bits = 8 * tensor.element_size()
    head = struct.pack("<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, tensor.dim(), code, bits, 1)
    return head + b"".join(map(u64, tensor.shape)) + sized(tensor.numpy().tobytes())


def params_bytes(weights):
    tensors = b"".join(map(tensor_bytes, weights.values()))
    return u64(0xF7E58D4F05049CB7) + u64(0) + names_bytes(weights) + u64(len(weights)) + tensors


def blob_bytes(graph_json, weights, *records):
    tensors = (
        u64(len(weights)) + names_bytes(weights) + b"".join(map(tensor_bytes, weights.values()))
    )
    factory = sized(b"GraphExecutorFactory") + sized(graph_json.encode()) + tensors
    return sized(
        u64(2 + len(records)) + factory + sized(b"default") + sized(b"_lib") + b"".join(records)
    )


def write_files(folder, graph_json, weights=None):
    """The arguments of load_graph."""
    (folder / "graph.json").write_text(graph_json)
    (folder / "graph.params").write_bytes(params_bytes(weights or {}))
    module = built_module(PACKED)
    return {"path": folder / "graph.json", "module": module, "params": folder / "graph.params"}


def export(folder, graph_json, weights, *flags):
    """One library with the graph and the weights inside."""
    (folder / "blob").write_bytes(blob_bytes(graph_json, weights))
    return built_module(PACKED, f'-DBLOB="{folder / "blob"}"', *flags)


def scaling_graph(weight_names=("layer.0.weight", "gain"), size=3):
    """2 * x * each weight. With the default weights, that is x * [20, 40, 60]."""
    graph = Graph()
    value = graph.call("parallel_double", graph.argument("x", [size]))
    for name in weight_names:
        value = graph.call("multiply", value, graph.argument(name, [size]))
    values = [torch.arange(1.0, size + 1), torch.full([size], 10.0)]
    return graph.json(value), dict(zip(weight_names, values, strict=False))


def build_and_run(project, folder, *model_sources):
    """What the CMake project's program prints, once it is built in `folder`."""
    settings = [
        f"-Dopbridge_DIR={opbridge.cmake_dir()}",
        f"-DOPBRIDGE_TORCH_DIR={Path(torch.__file__).parent}",
        f"-DMODEL_SOURCES={';'.join(map(str, model_sources))}",
    ]
    subprocess.run(["cmake", "-S", project, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return subprocess.check_output("./program", cwd=folder, text=True)


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]
