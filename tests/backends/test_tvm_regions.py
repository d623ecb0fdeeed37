"""Graphs that TVM partitioned for BNNS or oneDNN, written here as its serialiser writes them."""

import json
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import opbridge
from support import built_module
from support.backends import needs_native, weight
from support.graphs import PACKED, Graph, as_list, names_bytes, sized, tensor_bytes, u64

SYMBOL = "tvmgen_default_main_0"


class Region:
    """Each method takes and returns tensors, which are also the expected values."""

    def __init__(self):
        self.nodes, self.tensors, self.inputs, self.constants = [], [], [], {}

    def _add(self, op, name, tensor, attributes=(), **fields):
        types = {"shape": [[tensor.shape]], "dtype": [["float32"]]}
        self.nodes.append({"op": op, "name": name, "attrs": types | dict(attributes), **fields})
        self.tensors.append(tensor)
        return tensor

    def _entries(self, tensors):
        return [[[id(known) for known in self.tensors].index(id(x)), 0, 0] for x in tensors]

    def input(self, *shape):
        self.inputs.append(torch.randn(shape))
        return self._add("input", f"i{len(self.inputs)}", self.inputs[-1])

    def constant(self, tensor):
        name = f"{SYMBOL}_const_{len(self.constants)}"
        self.constants[name] = tensor = tensor.contiguous()
        return self._add("const", name, tensor)

    def kernel(self, name, inputs, expected, **attributes):
        known = {id(tensor) for tensor in self.tensors}
        entries = self._entries([x if id(x) in known else self.constant(x) for x in inputs])
        texts = {key: [list(map(str, as_list(value)))] for key, value in attributes.items()}
        counts = {"num_inputs": str(len(inputs)), "num_outputs": "1"}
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
        region = {"symbol": SYMBOL, "nodes": self.nodes, "arg_nodes": leaves}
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
        return built_module(PACKED, f'-DBLOB="{folder / "blob"}"')

    def check(self, folder, *heads, **options):
        net = opbridge.load_graph(self.export(folder, *heads, **options))
        torch.testing.assert_close(as_list(net(*self.inputs)), list(heads), rtol=1e-4, atol=1e-4)
        return net


@needs_native
def test_the_bnns_composites_reach_the_backend_and_survive_saving(tmp_path):
    region = Region()
    y = region.input(2, 4, 9, 9)
    names = ["bias_relu", "relu", "bias_sigmoid", "sigmoid", "bias"]
    for name, bias_shape in zip(names, [[4], None, [4, 1, 1], None, [1, 4, 1, 1]], strict=True):
        w, bias = weight(4, 4, 3, 3), bias_shape and torch.randn(bias_shape)
        c = F.conv2d(y, w, bias.flatten() if bias_shape else None, padding=1)
        expected = c.relu() if "relu" in name else c.sigmoid() if "sigmoid" in name else c
        inputs = [y, w, bias] if bias_shape else [y, w]
        y = region.kernel(f"bnns.conv2d_{name}", inputs, expected, padding=(1,) * 4, out_layout="")
    z = region.input(60, 64)
    for name, tail in [("_gelu", lambda d: F.gelu(d, approximate="tanh")), ("", lambda d: d)]:
        w, bias = 3 * weight(64, 64), torch.randn(64)
        z = region.kernel(
            f"bnns.dense_bias{name}", [z, w, bias], tail(F.linear(z, w, bias)), units=""
        )

    net = region.check(tmp_path, y, z)
    steps = [f"native.conv2d_{name}" for name in names] + ["native.dense_bias_gelu"]
    assert ", ".join(["layout_transform", *steps, "native.dense_bias"]) in net.explain()
    net.save(tmp_path / "net.opb")
    for copy in (opbridge.load_graph(tmp_path / "net.opb"), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(copy(*region.inputs), net(*region.inputs), rtol=0, atol=0)


def test_the_standalone_operators(tmp_path):
    region = Region()
    x, a, kernel = region.input(2, 4, 8, 7), region.input(3, 5, 6), region.kernel
    w, b, (gamma, beta), matrix = (
        weight(6, 2, 3, 2),
        weight(1, 2, 6),
        torch.randn(2, 4),
        weight(3, 6),
    )
    window = {"pool_size": (3, 3), "strides": (2, 2)}
    uneven = F.pad(x, (0, 1, 1, 0), value=math.nan).unfold(2, 3, 2).unfold(3, 3, 2)
    convolved = F.conv2d(F.pad(x, (1, 0, 0, 2)), w, None, (2, 1), 0, (1, 2), 2)
    settings = {"padding": (0, 1, 2, 0), "strides": (2, 1), "dilation": (1, 2), "groups": 2}
    heads = [
        kernel("nn.conv2d", [x, w], convolved, **settings),
        kernel("nn.dense", [a, matrix], a @ matrix.T),
        kernel("nn.batch_matmul", [a, b], a @ b.mT, transpose_a=0, transpose_b=1),
        kernel(
            "nn.instance_norm",
            [x, gamma, beta],
            F.instance_norm(x, weight=gamma, eps=0.5),
            epsilon=0.5,
            center=0,
        ),
        kernel("nn.global_avg_pool2d", [x], x.mean((2, 3), keepdim=True)),
        kernel("nn.global_max_pool2d", [x], x.amax((2, 3), keepdim=True)),
        kernel("nn.max_pool2d", [x], F.max_pool2d(x, 3, 2, 1), padding=1, **window),
        kernel("nn.max_pool2d", [x], F.max_pool2d(x, 3, 2, ceil_mode=True), ceil_mode=1, **window),
        kernel("nn.avg_pool2d", [x], uneven.nanmean((4, 5)), padding=(1, 0, 0, 1), **window),
    ]
    for ceil_mode, counts in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        expected = F.avg_pool2d(x, 3, 2, 1, bool(ceil_mode), bool(counts))
        options = {"padding": (1, 1), "ceil_mode": ceil_mode, "count_include_pad": counts}
        heads.append(kernel("nn.avg_pool2d", [x], expected, **window, **options))
    region.check(tmp_path, *heads)


def test_the_dnnl_composites(tmp_path):
    region = Region()
    x, a, kernel = region.input(2, 5, 6, 4), region.input(60, 64), region.kernel
    w, bias, matrix = weight(4, 4, 1, 1), torch.randn(4), 3 * weight(64, 64)
    c = F.conv2d(x.permute(0, 3, 1, 2), w, bias).permute(0, 2, 3, 1)
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    hwio, d = w.permute(2, 3, 1, 0), a @ matrix.T
    constants = map(torch.tensor, (math.sqrt(2), 1.0, 0.5))
    heads = [
        kernel("dnnl.conv2d_bias_sum_relu", [x, hwio, bias, x], (c + x).relu(), **layouts),
        kernel("dnnl.dense_gelu", [a, matrix, *constants], F.gelu(d)),
        kernel("dnnl.dense_swish", [a, matrix], F.silu(d)),
        kernel("dnnl.dense_clip", [a, matrix], d.clamp(-1, 0.5), a_min=-1, a_max=0.5),
        kernel("multiply", [kernel("tanh", [a], a.tanh()), a], a.tanh() * a),
    ]
    region.check(tmp_path, *heads, key=b"dnnl_json")


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("bnns.conv2d_mish", {}, "does not know the composite or operator 'bnns.conv2d_mish'"),
        ("dnnl.qnn.conv2d", {}, "does not know the composite or operator 'dnnl.qnn.conv2d'"),
        (
            "nn.conv2d",
            {"data_layout": "NCHW8c"},
            "cannot run 'nn.conv2d' with data_layout 'NCHW8c'",
        ),
        ("nn.conv2d", {"strides": (0, 1)}, "cannot run 'nn.conv2d' with strides '0, 1'"),
        ("nn.conv2d", {"padding": 1}, "shape of 'nn.conv2d' do not fit"),
        ("bnns.conv2d_bias", {}, "shape of 'bnns.conv2d_bias' do not fit"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, name, attributes, message):
    region = Region()
    x, w = region.input(1, 2, 5, 5), weight(2, 2, 3, 3)
    y = region.kernel(name, [x, w], F.conv2d(x, w), **attributes)
    with pytest.raises(Exception, match=f"{SYMBOL}.*{message}"):
        opbridge.load_graph(region.export(tmp_path, y))
