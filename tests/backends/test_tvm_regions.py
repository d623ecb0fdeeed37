"""Graphs that TVM partitioned for BNNS or oneDNN."""

import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opbridge
from support import built_module
from support.backends import needs_native, weight
from support.graphs import DATA, PACKED, needs_data, params_bytes
from support.regions import SYMBOL, Region, stored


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


ACTIVATIONS = {
    "": (lambda y: y, [], {}),
    "_relu": (torch.relu, [], {}),
    "_tanh": (torch.tanh, [], {}),
    "_sigmoid": (torch.sigmoid, [], {}),
    "_clip": (lambda y: y.clamp(-0.25, 0.5), [], {"a_min": -0.25, "a_max": 0.5}),
    "_gelu": (F.gelu, [math.sqrt(2), 1.0, 0.5], {}),
    "_swish": (F.silu, [], {}),
    "_mish": (F.mish, [1.0], {}),
}


@pytest.mark.parametrize(
    ("layer", "function", "axes"),
    [
        ("dense", F.linear, 0),
        ("conv1d", F.conv1d, 1),
        ("conv2d", F.conv2d, 2),
        ("conv3d", F.conv3d, 3),
        ("deconv2d", F.conv_transpose2d, 2),
        ("deconv3d", F.conv_transpose3d, 3),
    ],
)
def test_every_pattern_of_dnnl(tmp_path, layer, function, axes):
    region, heads = Region(), []
    x = region.input(2, 4, *[5, 4, 6][:axes])
    for ending, (activation, numbers, attributes) in ACTIVATIONS.items():
        for stage in ("_bias", "") if ending else ("_bias",):
            w, bias = weight(4, 4, *[3] * axes), torch.randn(4, *[1] * axes)
            y = activation(function(x, w) + bias if stage else function(x, w))
            inputs = [x, w, *([bias] if stage else []), *map(torch.tensor, numbers)]
            heads.append(region.kernel(f"dnnl.{layer}{stage}{ending}", inputs, y, **attributes))
    region.check(tmp_path, *heads, key=b"dnnl_json")


def test_a_pattern_computes_with_the_operands_that_it_matched(tmp_path):
    """They are wildcards in TVM's patterns, so they need not be a usual bias or constant."""
    region = Region()
    x, a, kernel = region.input(2, 4, 4, 4), region.input(3, 5), region.kernel
    w, matrix, residual = weight(4, 4, 1, 1), weight(2, 5), region.input(3, 2)
    c, d, bias = F.conv2d(x, w), a @ matrix.T, torch.randn(2)
    p, q, r = torch.rand(4, 1) + 1, torch.rand(4, 1, 1) + 1, torch.tensor(3.0)
    heads = [
        kernel("dnnl.conv2d_bias_tanh", [x, w, addend], (c + addend).tanh())
        for addend in (torch.randn(4), torch.tensor(2.0), region.input(2, 4, 4, 4), p)
    ]
    heads += [
        kernel("dnnl.conv2d_gelu", [x, w, p, q, r], c * ((c / p).erf() + q) * r),
        kernel("dnnl.conv2d_mish", [x, w, r], c * (c.exp() + r).log().tanh()),
        kernel("dnnl.dense_bias_sum", [a, matrix, bias, residual], d + bias + residual),
        kernel("dnnl.conv2d_bias_sum_relu", [x, w, q], (c + q + x).relu()),
    ]
    region.check(tmp_path, *heads, key=b"dnnl_json")


def test_a_dense_layer_that_uses_an_unknown_input_twice_is_refused(tmp_path):
    region = Region()
    x, w, bias = region.input(3, 4), weight(4, 4), torch.randn(4)
    y = region.kernel("dnnl.dense_bias_sum", [x, w, bias], F.linear(x, w, bias) + x)
    with pytest.raises(RuntimeError, match="dense_bias_sum' uses one of its inputs twice"):
        opbridge.load_graph(region.export(tmp_path, y))


@needs_native
def test_blocked_layers_are_fused_with_no_copy_between_them(tmp_path):
    region = Region()
    x = torch.randn(1, 16, 6, 6)
    y = region.given(stored(x, "NCHW", "NCHW8c"))
    layouts = {"data_layout": "NCHW8c", "kernel_layout": "OIHW8i8o", "padding": 1}
    for _ in range(3):
        w, bias = weight(16, 16, 3, 3), torch.randn(1, 16, 1, 1)
        x = (F.conv2d(x, w, padding=1) + bias).relu()
        inputs = [y, stored(w, "OIHW", "OIHW8i8o"), stored(bias, "NCHW", "NCHW8c")]
        y = region.kernel("dnnl.conv2d_bias_relu", inputs, stored(x, "NCHW", "NCHW8c"), **layouts)
    assert ", ".join(["native.conv2d_bias_relu"] * 3) in region.check(tmp_path, y).explain()


def test_a_head_may_repeat_or_be_an_input_or_a_constant(tmp_path):
    region = Region()
    x, constant = region.input(2, 3), region.constant(torch.randn(4))
    y = region.kernel("abs", [x], x.abs())
    region.check(tmp_path, y, x, constant, y)


@needs_data
@pytest.mark.parametrize(
    "name", ["bnns_block", "dnnl_pointwise", "dnnl_residual", "dnnl_transposed", "dnnl_volume"]
)
def test_what_tvm_0_19_exported_gives_its_results(name):
    stem = DATA / "tvm-0.19" / name
    net = opbridge.load_graph(built_module(PACKED, f'-DBLOB="{stem}.blob"'))
    inputs = {key: torch.tensor(value) for key, value in np.load(f"{stem}.inputs.npz").items()}
    expected = torch.tensor(np.load(f"{stem}.outputs.npz")["arr_0"])
    torch.testing.assert_close(net(**inputs), expected, rtol=1e-4, atol=1e-5)


def test_params_may_repeat_a_regions_constant_but_not_change_it(tmp_path):
    region, params = Region(), tmp_path / "new.params"
    x, w = region.input(2, 3), weight(4, 3)
    library = region.export(tmp_path, region.kernel("nn.dense", [x, w], x @ w.T))
    params.write_bytes(params_bytes(region.constants))
    torch.testing.assert_close(opbridge.load_graph(library, params=params)(x), x @ w.T)
    params.write_bytes(params_bytes({f"{SYMBOL}_const_0": 2 * w}))
    with pytest.raises(RuntimeError, match="const_0' differs from the one that is built into"):
        opbridge.load_graph(library, params=params)


def test_a_3d_transposed_convolution_from_before_tvm_0_12_is_refused(tmp_path):
    region = Region()
    x, w = region.input(1, 2, 3, 3, 3), weight(2, 2, 1, 1, 1)
    y = region.kernel(
        "nn.conv3d_transpose", [x, w], F.conv_transpose3d(x, w), kernel_layout="OIDHW"
    )
    del region.header["symbol"]
    with pytest.raises(RuntimeError, match=r"conv3d_transpose' is from a TVM before 0\.12"):
        opbridge.load_graph(region.export(tmp_path, y))


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("bnns.conv2d_mish", {}, "does not know the composite or operator 'bnns.conv2d_mish'"),
        ("dnnl.qnn.conv2d", {}, "does not know the composite or operator 'dnnl.qnn.conv2d'"),
        ("dnnl.conv2d_relu_bias", {}, "does not know the composite or operator"),
        ("nn.conv2d", {"padding_mode": "wrap"}, "not know the attribute 'padding_mode' of 'nn.c"),
        ("dnnl.conv2d_relu", {"a_min": 1}, "not know the attribute 'a_min'"),
        ("nn.conv2d", {"out_dtype": "float16"}, "with out_dtype 'float16'"),
        ("nn.conv2d", {"kernel_size": (3, 1)}, "with kernel_size '3, 1'"),
        ("nn.conv2d", {"channels": 4}, "shape of 'nn.conv2d' do not fit"),
        ("nn.conv2d", {"groups": 2}, "shape of 'nn.conv2d' do not fit"),
        ("nn.conv2d", {"data_layout": "NCHW8c"}, "shape of 'nn.conv2d' do not fit"),
        ("nn.conv2d", {"data_layout": "NCHH"}, "with data_layout 'NCHH'"),
        ("nn.conv2d", {"data_layout": "NCHW8"}, "with data_layout 'NCHW8'"),
        ("nn.conv2d", {"data_layout": "NCHW0c"}, "with data_layout 'NCHW0c'"),
        ("nn.conv2d", {"kernel_layout": "OIHW8n"}, "with kernel_layout 'OIHW8n'"),
        ("nn.conv2d", {"padding": (0, 0, 0)}, "with padding '0, 0, 0'"),
        ("nn.conv2d", {"dilation": 2**40}, "with dilation '1099511627776'"),
        ("nn.max_pool2d", {}, "with pool_size unset"),
        ("nn.max_pool2d", {"pool_size": 3, "out_layout": "NHWC"}, "with out_layout 'NHWC'"),
        ("nn.softmax", {"axis": 4}, "with axis '4'"),
        ("nn.leaky_relu", {}, "with alpha unset"),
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
