"""Each operator that TVM offloads to BNNS or oneDNN, over its attributes and layouts."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from support.backends import weight
from support.regions import Region, padded, stored, windows


def draw(rng, axes, low, high):
    return tuple(rng.randint(low, high) for _ in range(axes))


def draw_padding(rng, axes):
    return draw(rng, axes, 0, 2) * 2 if rng.random() < 0.5 else draw(rng, 2 * axes, 0, 2)


def shuffled(rng, letters):
    return "".join(rng.sample(letters, len(letters)))


def test_pointwise_operators(tmp_path):
    region = Region()
    x, kernel = region.input(3, 1, 5), region.kernel
    size, halves = kernel("abs", [x], x.abs()), region.given(torch.arange(-2.5, 3))
    column, scalar = region.input(4, 1), torch.tensor(1.5)
    heads = [
        kernel("exp", [x], x.exp()),
        kernel("log", [size], size.log()),
        kernel("sqrt", [size], size.sqrt()),
        kernel("tanh", [x], x.tanh()),
        kernel("sigmoid", [x], x.sigmoid()),
        kernel("round", [halves], torch.tensor([-2.0, -2, 0, 0, 2, 2])),
        kernel("nn.relu", [x], x.relu()),
        kernel("nn.leaky_relu", [x], F.leaky_relu(x, -2.5), alpha=-2.5),
        kernel("clip", [x], x.clamp(-0.5, 0.25), a_min=-0.5, a_max=0.25),
        kernel("clip", [x], x.clamp(min=0.1), a_min=0.1, a_max=1.7976931348623157e308),
        kernel("clip", [x], x.clamp(max=0), a_min=-math.inf, a_max=0),
        kernel("clip", [x], torch.ones_like(x), a_min=1, a_max=0),
        kernel("add", [column, x], column + x),
        kernel("add", [x, x], 2 * x),
        kernel("multiply", [scalar, x], scalar * x),
    ]
    region.check(tmp_path, *heads, key=b"dnnl_json")


def test_products_of_matrices(tmp_path):
    region, heads = Region(), []
    for flip_a, flip_b, batches in itertools.product((0, 1), (0, 1), [(2, 2), (1, 3), (3, 1)]):
        a = region.input(batches[0], *((4, 3) if flip_a else (3, 4)))
        b = region.input(batches[1], *((5, 4) if flip_b else (4, 5)))
        y = (a.mT if flip_a else a) @ (b.mT if flip_b else b)
        flags = {"transpose_a": flip_a, "transpose_b": flip_b, "out_dtype": "float32"}
        heads.append(region.kernel("nn.batch_matmul", [a, b], y, **flags))
    for shape in [(4,), (2, 4), (2, 3, 4)]:
        x, w = region.input(*shape), region.input(5, 4)
        heads.append(region.kernel("nn.dense", [x, w], x @ w.T, units=5, out_dtype=""))
    region.check(tmp_path, *heads)


@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 3, 4, 5), (1, 3, 1, 1)], ids=str)
def test_norms_along_every_axis(tmp_path, shape):
    region, heads, rank = Region(), [], len(shape)
    x = region.input(*shape)
    for axis, (scale, center) in itertools.product(range(-1, rank), [(1, 1), (0, 1), (1, 0)]):
        vectors = (torch.rand(4, shape[axis]) + 0.5).unbind()
        gamma, beta, mean, variance = (v.view(-1, *[1] * (rank - 1 - axis % rank)) for v in vectors)
        others = [other for other in range(1, rank) if other != axis % rank]
        settings = {"axis": axis, "epsilon": 0.25, "scale": scale, "center": center}
        for name, (spread, middle) in {
            "nn.batch_norm": (variance, mean),
            "nn.layer_norm": torch.var_mean(x, axis, correction=0, keepdim=True),
            "nn.instance_norm": torch.var_mean(x, others, correction=0, keepdim=True),
        }.items():
            y = (x - middle) / (spread + 0.25).sqrt() * gamma**scale + beta * center
            if name == "nn.batch_norm":
                results = (y, vectors[2].clone(), vectors[3].clone())
                heads += region.kernel(name, [x, *vectors], results, **settings)
            else:
                heads.append(region.kernel(name, [x, *vectors[:2]], y, **settings))
        heads.append(region.kernel("nn.softmax", [x], x.softmax(axis), axis=axis))
    region.check(tmp_path, *heads)


def test_batch_norm_with_statistics_that_are_inputs(tmp_path):
    region = Region()
    x, vectors = region.input(2, 3), [region.given(torch.rand(3) + 0.5) for _ in range(4)]
    y = F.batch_norm(x, *vectors[2:], *vectors[:2])
    results = region.kernel("nn.batch_norm", [x, *vectors], (y, *map(torch.clone, vectors[2:])))
    region.check(tmp_path, *results)


@pytest.mark.parametrize("axes", [2, 3])
def test_pooling(tmp_path, axes):
    region, heads, rng = Region(), [], random.Random(axes)
    plain = "NC" + "DHW"[-axes:]
    while len(heads) < 120:
        x = torch.randn(2, 4, *draw(rng, axes, 2, 7))
        layout = rng.choice([plain, plain + "2c", shuffled(rng, plain)])
        settings = {
            "pool_size": draw(rng, axes, 1, 3),
            "strides": draw(rng, axes, 1, 3),
            "dilation": draw(rng, axes, 1, rng.randint(1, 2)),
            "padding": rng.choice([draw_padding(rng, axes), draw(rng, axes, 0, 1) * 2]),
            "ceil_mode": int(rng.random() < 0.3),
        }
        try:
            bare, filled = (windows(x, **settings, fill=fill) for fill in (math.nan, 0.0))
        except RuntimeError:  # The window is larger than the image.
            continue
        lowest, given = torch.finfo().min, region.given(stored(x, plain, layout))
        for kind, y, options in [
            ("max", bare.nan_to_num(lowest).amax(-1), {}),
            ("avg", bare.nanmean(-1).nan_to_num(), {"count_include_pad": 0}),
            ("avg", filled.nanmean(-1).nan_to_num(), {"count_include_pad": 1}),
        ]:
            options |= settings | {"layout": layout, "out_layout": rng.choice(["", layout])}
            y = stored(y, plain, layout)
            heads.append(region.kernel(f"nn.{kind}_pool{axes}d", [given], y, **options))
    region.check(tmp_path, *heads)


def test_global_pooling(tmp_path):
    region, heads, x = Region(), [], torch.randn(2, 6, 3, 5)
    for layout in ("NCHW", "NHWC", "NCHW4c", "CHWN2n"):
        given = region.given(stored(x, "NCHW", layout))
        for kind, reduce in [("avg", torch.mean), ("max", torch.amax)]:
            y = stored(reduce(x, (2, 3), keepdim=True), "NCHW", layout)
            heads.append(region.kernel(f"nn.global_{kind}_pool2d", [given], y, layout=layout))
    region.check(tmp_path, *heads)


def transposed_convolution(x, w, strides, dilation, padding, groups, output_padding):
    axes = len(strides)
    whole = getattr(F, f"conv_transpose{axes}d")(x, w, None, strides, 0, 0, groups, dilation)
    return padded(padded(whole, (0,) * axes + output_padding), [-side for side in padding])


def convolution(x, w, strides, dilation, padding, groups):
    function = getattr(F, f"conv{len(strides)}d")
    return function(padded(x, padding), w, None, strides, 0, dilation, groups)


def add_random_convolution(region, rng, axes, transposed):
    """With a bias, in layouts whose blocks need padding wherever TVM's type rules allow that."""
    spatial, groups = "DHW"[-axes:], rng.choice([1, 1, 2, 4])
    plain, letters = "NC" + spatial, ("IO" if transposed else "OI") + spatial
    ins, outs = 4 * rng.randint(1, 2), groups * rng.randint(1, 3)
    x, taps = torch.randn(2, ins, *draw(rng, axes, 5, 7)), draw(rng, axes, 1, 3)
    w = weight(*((ins, outs // groups) if transposed else (outs, ins // groups)), *taps)
    settings = {"strides": draw(rng, axes, 1, 3), "dilation": draw(rng, axes, 1, 2)}
    settings |= {"padding": draw_padding(rng, axes), "groups": groups}
    if transposed:
        settings["output_padding"] = draw(rng, axes, 0, rng.randint(0, 2))
    y = (transposed_convolution if transposed else convolution)(x, w, **settings)

    if groups > 1 and rng.random() < 0.5:
        w, letters = w.unflatten(0, (groups, -1)), "G" + letters
    data, out = (rng.choice([plain, plain + "4c", shuffled(rng, plain)]) for _ in range(2))
    blocks = ["", "8o", "2i4o", "4o16i", *["8g"] * ("G" in letters)]
    filters = rng.choice([letters, shuffled(rng, letters)]) + rng.choice(blocks)
    if filters.endswith("o") and "G" not in letters and ins == groups and not transposed:
        filters = letters  # Padding could make it look like a weight with a channel multiplier.
    settings |= {"data_layout": data, "out_layout": "" if out == data else out}
    settings |= {"kernel_layout": filters, "channels": outs, "kernel_size": taps, "out_dtype": ""}
    inputs = [region.given(stored(x, plain, data)), stored(w, letters, filters)]
    if rng.random() < 0.25:
        region.given(inputs[1])
    y = stored(y, plain, out)
    if rng.random() < 0.5:
        name = f"nn.conv{axes}d" + "_transpose" * transposed
        return region.kernel(name, inputs, y, **settings)
    bias = torch.randn([rng.choice([1, extent]) for extent in y.shape[rng.randint(0, 2) :]])
    name = f"dnnl.{'de' * transposed}conv{axes}d_bias_tanh"
    return region.kernel(name, [*inputs, bias], (y + bias).tanh(), **settings)


@pytest.mark.parametrize(("axes", "transposed"), [(1, 0), (2, 0), (3, 0), (2, 1), (3, 1)])
def test_convolutions(tmp_path, axes, transposed):
    region, rng = Region(), random.Random(axes)
    heads = [add_random_convolution(region, rng, axes, transposed) for _ in range(40)]
    region.check(tmp_path, *heads, key=b"dnnl_json")


@pytest.mark.parametrize(
    ("name", "function", "plain", "layout"),
    [
        ("nn.conv2d", F.conv2d, "OIHW", "OWHI"),
        ("nn.conv2d_transpose", F.conv_transpose2d, "IOHW", "IWHO"),
    ],
)
def test_a_grouped_weight_that_only_looks_channels_last(tmp_path, name, function, plain, layout):
    region, x, w = Region(), torch.randn(2, 8, 7, 5), weight(8, 2, 2, 1)
    inputs = [region.given(stored(x, "NCHW", "NHWC")), region.given(stored(w, plain, layout))]
    y = stored(function(x, w, groups=4), "NCHW", "NHWC")
    settings = {"data_layout": "NHWC", "kernel_layout": layout, "groups": 4}
    region.check(tmp_path, region.kernel(name, inputs, y, **settings))


def test_a_depthwise_weight_with_its_multiplier_along_i(tmp_path):
    region = Region()
    x, w = region.input(1, 3, 5, 5), weight(6, 1, 2, 2)
    hwoi = stored(w.view(3, 2, 2, 2), "OIHW", "HWOI")
    settings = {"groups": 3, "channels": 6, "kernel_size": (2, 2), "kernel_layout": "HWOI"}
    region.check(
        tmp_path, region.kernel("nn.conv2d", [x, hwoi], F.conv2d(x, w, groups=3), **settings)
    )


@pytest.mark.parametrize("channels", [10, ""])
def test_channels_that_do_not_fill_their_blocks(tmp_path, channels):
    region, x, w = Region(), torch.randn(1, 5, 4, 4), weight(10, 5, 1, 1)
    given, y = region.given(stored(x, "NCHW", "NCHW8c")), F.conv2d(x, w)
    inputs = [given, stored(w, "OIHW", "OIHW8i48o")]
    settings = {"data_layout": "NCHW8c", "kernel_layout": "OIHW8i48o", "channels": channels}
    heads = [
        region.kernel("nn.conv2d", inputs, stored(y, "NCHW", out), out_layout=out, **settings)
        for out in ("NCHW", "NCHW8c")
    ]
    region.check(tmp_path, *heads)
