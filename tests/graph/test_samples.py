"""Files that TVM 0.19 wrote, and files from public projects. Their kernels are not among them."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import opbridge
from opbridge._inspect import describe
from support import built_module
from support.graphs import DATA, PACKED, as_list, needs_data

pytestmark = needs_data

INDEX = json.loads((DATA / "public/index.json").read_text()) if DATA.is_dir() else []


def load_with_idle_kernels(graph, folder, *flags, **files):
    """Loads `graph`, or with no `files` the library itself, on kernels that write nothing."""
    nodes = json.loads(graph.read_text())["nodes"]
    names = {node["attrs"]["func_name"] for node in nodes if node["op"] == "tvm_op"}
    (folder / "idle.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in names))
    library = built_module(PACKED, folder / "idle.c", "-D_lookup_linked_param=unused", *flags)
    if not files:
        return opbridge.load_graph(library)
    return opbridge.load_graph(graph, module=library, **files)


@pytest.mark.parametrize("facts", INDEX, ids=lambda facts: facts["name"])
def test_a_public_file_has_its_recorded_figures(facts, tmp_path):
    path = DATA / "public" / facts["name"]
    found = describe(path)
    if path.suffix == ".params":
        assert found["tensors"] == facts["tensors"]
        return
    for key in ("nodes", "kernel_nodes", "storage_bytes"):
        assert found[key] == facts[key]
    assert len(found["inputs"]) == facts["arg_nodes"]

    net = load_with_idle_kernels(path, tmp_path, params=None)
    outputs = as_list(
        net(*(torch.empty(x["shape"], dtype=vars(torch)[x["dtype"]]) for x in found["inputs"]))
    )
    assert [list(output.shape) for output in outputs] == facts["output_shapes"]
    assert [str(output.dtype)[6:] for output in outputs] == facts["output_dtypes"]


def test_params_may_supply_every_argument(tmp_path):
    stem = DATA / "public/nnvm_4in2out"
    params = stem.with_suffix(".params")
    net = load_with_idle_kernels(stem.with_suffix(".json"), tmp_path, params=params)
    assert [len(output) for output in net()] == [2, 3]
    assert list(net.state_dict()) == ["data1", "data2", "data3", "data4"]


def dense(x, packed):
    return x @ packed.permute(1, 0, 2).flatten(1)


def convolve(x, packed, bias, **options):
    weight = packed.permute(0, 5, 1, 4, 2, 3).flatten(2, 3).flatten(0, 1)
    return functional.conv2d(x, weight, bias.flatten(), padding=1, **options)


def mlp(features, p0, p1, p2, p3):
    return [(dense((dense(features, p0) + p1).relu(), p2) + p3).log_softmax(-1)]


def int8_dense(codes, p0, p1):
    return [((dense(codes.int(), p0.int()) + p1) >> 8).clamp(-128, 127).to(torch.int8)]


def convnet(image, p0, p1, p2, p3, p4):
    hidden = convolve(image, p0, p1, stride=2).relu()
    return [dense((convolve(hidden, p2, p3) + hidden).relu().mean((2, 3)), p4)]


def multi_output(a, b, p0, p1):
    total = a + b
    left, right = total.chunk(2, 1)
    mask = (left < right) & p0
    return [total, total.view(2, 12), mask, total.max(), right.half() + p1, a.flatten()]


@pytest.mark.parametrize("model", [mlp, int8_dense, convnet, multi_output])
def test_the_weights_of_an_export_give_tvms_results(model, tmp_path):
    def path(suffix):
        return DATA / f"tvm-0.19/{model.__name__}.{suffix}"

    apart = load_with_idle_kernels(path("graph.json"), tmp_path, params=path("params"))
    whole = load_with_idle_kernels(path("graph.json"), tmp_path, f'-DBLOB="{path("blob")}"')
    inputs = {name: torch.tensor(value) for name, value in np.load(path("inputs.npz")).items()}
    expected = [torch.tensor(value) for value in np.load(path("outputs.npz")).values()]

    for net in (apart, whole):
        torch.testing.assert_close(model(*inputs.values(), **net.state_dict()), expected)
        outputs = as_list(net(**inputs))
        assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in expected]
