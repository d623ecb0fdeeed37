"""Checks the CUDA that is generated for a traced graph, with no GPU."""

import json
from pathlib import Path

import pytest
import torch

import opbridge
from opbridge import _native
from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Role, Roles
from opbridge._compiler.writes import find_writes
from support import fresh_namespace

needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch brings no NVRTC")


def list_steps(graph, shape_of):
    """Also gives the traced node behind each of the graph's values, and the inputs' writes."""
    roles = Roles(graph)
    importer = Importer(roles, "test")
    importer.add_nodes(graph.nodes)
    writes = find_writes(graph, roles)
    readers = [node for node, role in roles.items() if role is Role.FOREIGN and node not in writes]
    roots = dict.fromkeys(roles.root(x) for node in readers for x in node.all_input_nodes)
    outputs = [root for root in roots if roles[root] is Role.NATIVE]
    importer.set_writes(list(map(importer.position_of, writes.values())))
    described = importer.describe([*outputs, *(write.args[1] for write in writes)])
    extents = list(map(shape_of, importer.inputs))
    listing = _native.list_cuda_kernels(json.dumps(described | {"device": "cuda"}), extents)
    nodes = {number: node for node, number in importer._ids.items()}
    return json.loads(listing), nodes, writes


def _build_for_the_cpu(source, symbols):
    launches = "".join(f"launcher<fused::{name}>, " for name in symbols)
    launcher = Path(__file__).with_name("generated_launcher.cuh").read_text()
    # The preamble has PTX for a real GPU, and C++ for anything else.
    text = f"#undef __CUDA_ARCH__\n{source}#define LAUNCHERS {launches}\n{launcher}"
    # As in PyTorch, a cast of a float that no integer holds may give any number.
    options = {"emulate": True, "cuda_flags": ["-Xcompiler=-Og,-fno-sanitize=float-cast-overflow"]}
    return opbridge.load_inline(cuda_source=text, namespace=fresh_namespace(), **options)


def _run(library, number, kernel, tensors):
    workspace = torch.full([kernel["workspace_bytes"]], 255, dtype=torch.uint8)
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
    memory = [workspace, *(workspace.new_empty(0).set_(each) for each in storages.values())]
    fixed = [x.untyped_storage().data_ptr() + x.storage_offset() * x.itemsize for x in tensors]
    for phase, grid in enumerate(kernel["grids"]):
        numbers = [*fixed, *kernel["sizes"], workspace.data_ptr(), kernel["shares"], phase]
        library.launch_(memory, torch.tensor(numbers), number, *grid)


class _Memory:
    """A storage for each home, as the plan has. It starts as rubbish, or as eager's input."""

    def __init__(self, values, made, known):
        self._values, self._made, self._known, self._storages = values, made, known, {}

    def __getitem__(self, number):
        value = self._values[number]
        home = value["home"]
        if home not in self._storages:
            whole = self._values[home]
            steps = zip(whole["shape"], whole["strides"], strict=True)
            count = 1 + sum(max(size - 1, 0) * step for size, step in steps)
            size = count * getattr(torch, whole["dtype"]).itemsize
            self._storages[home] = torch.full([size], 77, dtype=torch.uint8).untyped_storage()
            if home not in self._made:
                self.fill(home, self._known[home])
        view = torch.empty(0, dtype=getattr(torch, value["dtype"]))
        return view.set_(self._storages[home], value["offset"], value["shape"], value["strides"])

    def fill(self, number, tensor):
        view = self[number]
        distinct = tuple(slice(None) if step else slice(1) for step in view.stride())
        view[distinct] = tensor[distinct]


class _Recorder(torch.fx.Interpreter):
    """Keeps each value as it was made, though a backward formula may then write to it."""

    def call_function(self, target, args, kwargs):
        if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
            args = (args[0].clone(), *args[1:])
        return super().call_function(target, args, kwargs)


def check_cuda_kernels(traced, inputs, compare, instead=None):
    """NVRTC compiles each kernel, and the CPU runs them in the memory that the passes gave them.

    Each result is compared with eager's, and then replaced by it. ``instead`` are other inputs for
    the kernels alone. Returns the kernels.
    """
    eager = _Recorder(traced, garbage_collect_values=False)
    eager.run(*inputs)
    placeholders = traced.graph.find_nodes(op="placeholder")
    values = eager.env | dict(zip(placeholders, instead or (), strict=False))
    listing, nodes, writes = list_steps(traced.graph, lambda node: values[node].shape)
    kernels = [step for step in listing["steps"] if "text" in step]
    texts = {kernel["symbol"]: kernel["text"] for kernel in kernels}
    source = listing["preamble"] + "".join(texts.values())
    assert _native.cuda_image_size(source, 80) > 0
    library = _build_for_the_cpu(source, texts)

    known = {number: values[node] for number, node in nodes.items()}
    made = {number for step in listing["steps"] for number in step["results"]}
    memory = _Memory(listing["values"], made, known)
    for step in listing["steps"]:
        tensors = [memory[number] for number in step["operands"] + step["results"]]
        checked = [number for number in step["results"] if number in known]
        if "text" in step:
            _run(library, list(texts).index(step["symbol"]), step, tensors)
            compare([memory[at] for at in checked], [known[at] for at in checked], step["name"])
        for number in checked:
            memory.fill(number, known[number])
    numbers = {node: number for number, node in nodes.items()}
    for write, target in writes.items():
        compare([memory[numbers[target]]], [values[write]], f"the write to {target.name}")
    return kernels
