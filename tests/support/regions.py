"""Regions for BNNS and oneDNN, written as TVM's serialiser writes them."""

import json
import math
import re

import torch
import torch.nn.functional as F

import opbridge
from support import built_module
from support.graphs import PACKED, Graph, as_list, names_bytes, sized, tensor_bytes, u64

SYMBOL = "tvmgen_default_main_0"


class Region:
    """Each method takes and returns tensors, which are also the expected values."""

    def __init__(self):
        self.nodes, self.tensors, self.inputs, self.constants = [], [], [], {}
        self.entries, self.header = {}, {"symbol": SYMBOL}

    def _add(self, op, name, tensor, attributes=(), **fields):
        """`tensor` may be a tuple, for a node with several results."""
        results = as_list(tensor)
        types = {"shape": [[x.shape for x in results]], "dtype": [["float32"] * len(results)]}
        self.nodes.append({"op": op, "name": name, "attrs": types | dict(attributes), **fields})
        for at, result in enumerate(results):
            self.entries[id(result)] = [len(self.nodes) - 1, at, 0]
        self.tensors += results
        return tensor

    def _entries(self, tensors):
        return [self.entries[id(x)] for x in tensors]

    def input(self, *shape):
        return self.given(torch.randn(shape))

    def given(self, tensor):
        """An input with these values."""
        self.inputs.append(tensor)
        return self._add("input", f"i{len(self.inputs)}", self.inputs[-1])

    def constant(self, tensor):
        name = f"{SYMBOL}_const_{len(self.constants)}"
        self.constants[name] = tensor = tensor.contiguous()
        return self._add("const", name, tensor)

    def kernel(self, name, inputs, expected, **attributes):
        entries = self._entries([x if id(x) in self.entries else self.constant(x) for x in inputs])
        texts = {key: [list(map(str, as_list(value)))] for key, value in attributes.items()}
        counts = {"num_inputs": str(len(inputs)), "num_outputs": str(len(as_list(expected)))}
        return self._add("kernel", name, expected, texts | counts, inputs=entries)

    def export(self, folder, *heads, key=b"bnns_json"):
        """A library whose graph is one call of the region."""
        graph = Graph()
        arguments = [graph.argument(f"x{at}", x.shape) for at, x in enumerate(self.inputs)]
        node = {"op": "tvm_op", "name": SYMBOL, "inputs": arguments}
        node["attrs"] = {"func_name": SYMBOL, "num_outputs": str(len(heads))}
        outputs = graph.add(node, [(head.shape, "float32", None) for head in heads])
        text = graph.json(*(outputs if len(heads) > 1 else [outputs]))
        leaves = [at for at, node in enumerate(self.nodes) if node["op"] != "kernel"]
        region = self.header | {"nodes": self.nodes, "arg_nodes": leaves}
        region = json.dumps(region | {"heads": self._entries(heads)})
        names = names_bytes(self.constants)
        tensors = u64(len(self.constants)) + b"".join(map(tensor_bytes, self.constants.values()))
        records = [
            sized(b"GraphExecutorFactory") + sized(text.encode()) + u64(0) * 2 + sized(b"default"),
            sized(b"const_loader") + names + tensors + names_bytes([SYMBOL]) + u64(1) + names,
            sized(b"_lib"),
            sized(key) + sized(SYMBOL.encode()) + sized(region.encode()) + names,
        ]
        (folder / "blob").write_bytes(sized(u64(len(records)) + b"".join(records)))
        return built_module(PACKED, f'-DBLOB="{folder / "blob"}"', "-D_lookup_linked_param=unused")

    def check(self, folder, *heads, **options):
        net = opbridge.load_graph(self.export(folder, *heads, **options))
        for result, head in zip(as_list(net(*self.inputs)), heads, strict=True):
            node = self.nodes[self.entries[id(head)][0]]
            torch.testing.assert_close(
                result, head, rtol=1e-4, atol=1e-4, msg=lambda text, node=node: f"{node}: {text}"
            )
        return net


def stored(tensor, plain, layout):
    """Relay's layout_transform, from the axes that `plain` names to a layout such as NCHW8c."""
    parts = re.findall(r"(\d*)(\D)", layout)
    letters = list(plain)
    for block, letter in parts:
        if block:
            axis, size = letters.index(letter.upper()), int(block)
            missing = -tensor.shape[axis] % size
            tensor = F.pad(tensor.movedim(axis, -1), (0, missing)).movedim(-1, axis)
            tensor = tensor.unflatten(axis, (-1, size))
            letters.insert(axis + 1, letter)
    return tensor.permute([letters.index(letter) for _, letter in parts]).contiguous()


def padded(x, padding, value=0.0):
    """Relay lists what comes before each axis, and then what comes after each."""
    before, after = padding[: len(padding) // 2], padding[len(padding) // 2 :]
    amounts = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return F.pad(x, amounts, value=value)


def windows(x, pool_size, strides, dilation, padding, ceil_mode, fill):
    """Each window along a new last axis, with `fill` for padding and NaN for what lies past it."""
    x = padded(x, padding, fill)
    if ceil_mode:
        x = padded(x, (*[0] * len(strides), *(stride - 1 for stride in strides)), math.nan)
    for axis, (size, stride, gap) in enumerate(zip(pool_size, strides, dilation, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    return x.flatten(-len(strides))
