"""Each graph here has one branch for each case, since tracing takes longer than all the rest."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opbridge
from support.backends import (
    assert_like_eager,
    checked,
    composites,
    needs_native,
    offloaded,
    weight,
    with_statistics,
)

pytestmark = needs_native

ROOT_TWO_OVER_PI = math.sqrt(2 / math.pi)
HALF = torch.tensor(0.5)

ACTIVATIONS = [
    ("", lambda x: x),
    ("_relu", F.relu),
    ("_relu", lambda x: x.clamp(min=0)),
    ("_relu6", F.relu6),
    ("_clip", lambda x: F.hardtanh(x, -0.25, 0.5)),
    ("_sigmoid", torch.sigmoid),
    ("_tanh", torch.tanh),
    ("_silu", F.silu),
    ("_silu", lambda x: x * x.sigmoid()),
    ("_hardswish", F.hardswish),
    ("_hardswish", lambda x: x * F.relu6(x + 3) / 6),
    ("_hardsigmoid", F.hardsigmoid),
    ("_gelu", F.gelu),
    ("_gelu", lambda x: F.gelu(x, approximate="tanh")),
    ("_gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    ("_gelu", lambda x: 0.5 * x * (1 + torch.tanh(ROOT_TWO_OVER_PI * (x + 0.044715 * x**3)))),
    ("_gelu", lambda x: (torch.tanh((x**3 * 0.044715 + x) * ROOT_TWO_OVER_PI) + 1) * HALF * x),
    ("_gelu", lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
]

NEAR_MISSES = [
    lambda x: 0.5 * x * (1 + torch.tanh(ROOT_TWO_OVER_PI * (x + 0.045 * x**3))),
    lambda x: 0.5 * x * (1 + torch.tanh(ROOT_TWO_OVER_PI * (x + 0.044715 * x**2))),
    lambda x: x * 0.5 * (1 + torch.erf(x / 1.4)),
    lambda x: x * (1.702 * x).sigmoid(),
    lambda x: x * F.relu6(x + 2) / 6,
    lambda x: x * x.flip(0).sigmoid(),
    lambda x: x * x.t().sigmoid(),
    lambda x: x.clamp(min=HALF.expand(64)),
    lambda x: x.clamp(1, -1),
    lambda x: x.double().relu(),
    lambda x: x[:, :32].relu(),
    lambda x: F.leaky_relu(x),
]


@pytest.fixture(params=["native", "onednn"])
def backend(request, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "native" if request.param == "onednn" else "")
    return request.param


def branches(layer, shape, tails, bias=True):
    """A function that applies each tail to a layer of its own."""
    weights = [(weight(*shape), torch.randn(shape[0]) if bias else None) for _ in tails]
    return lambda x: [tail(layer(x, *given)) for tail, given in zip(tails, weights, strict=True)]


@pytest.mark.parametrize(
    ("root", "layer", "shape", "data"),
    [
        ("conv2d_bias", F.conv2d, (20, 5, 3, 3), (2, 5, 9, 8)),
        ("conv2d", F.conv2d, (20, 5, 3, 3), (2, 5, 9, 8)),
        ("dense_bias", F.linear, (72, 64), (2, 33, 64)),
    ],
)
def test_each_activation_matches_and_keeps_nan(backend, root, layer, shape, data):
    cases = ACTIVATIONS if root.endswith("bias") else ACTIVATIONS[:6]
    x = 2 * torch.randn(data)
    x[1, 2, 3] = math.nan
    net = checked(branches(layer, shape, [f for _, f in cases], root.endswith("bias")), x)
    assert offloaded(net) == [f"{backend}.{root}{name}" for name, _ in cases]


def test_near_misses_are_left_out_of_the_composite(monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "merge_siblings")
    net = checked(branches(F.linear, (64, 64), NEAR_MISSES), torch.randn(64, 64))
    assert composites(net) == ["dense_bias"] * len(NEAR_MISSES)


def test_a_value_that_something_else_reads_is_not_swallowed(backend):
    tails = [
        lambda c: (c, c.relu()),
        lambda c: c.relu() + c,
        lambda c: (c * (s := c.sigmoid()), s),
        lambda c: ((s := c + c.mean()), s.relu()),
        lambda c: (c + c).relu(),
    ]
    net = checked(branches(F.conv2d, (8, 8, 1, 1), tails), torch.randn(2, 8, 5, 5))
    assert composites(net) == ["conv2d_bias"] * len(tails)


def test_a_residual_may_have_any_layout_and_stand_on_either_side(backend):
    w = [weight(8, 8, 3, 3) for _ in range(8)]

    def function(x, plain, last, row):
        c = [F.conv2d(x, given, padding=1) for given in w]
        return [
            (c[0] + plain).relu(),
            (last + c[1]).relu(),
            (c[2] + last).relu(),
            (s := c[3] + plain),
            s.relu(),
            (c[4] + row).relu(),
            torch.add(c[5], plain, alpha=2).relu(),
            (c[6] + c[7]).relu(),
        ]

    x, plain, last = torch.randn(3, 2, 8, 6, 6)
    last = last.contiguous(memory_format=torch.channels_last)
    net = checked(function, x, plain, last, torch.randn(6))
    assert sorted(composites(net)) == ["conv2d"] * 3 + ["conv2d_add"] + ["conv2d_add_relu"] * 4


def test_a_dense_layer_takes_a_strided_bias_and_a_residual_through_views(backend):
    w, bias = [weight(64, 64) for _ in range(4)], torch.randn(128)

    def function(x, square, live):
        return [
            (F.linear(x, w[0], bias[::2]) + x).relu(),
            F.linear(square, w[1], bias[:64]) + square.t(),
            F.linear(square, w[2]) + live[:64],
            F.linear(square, w[3]) + live[::2],
        ]

    net = checked(function, torch.randn(3, 20, 64), torch.randn(64, 64), torch.randn(128))
    assert composites(net) == ["dense_bias_add_relu", "dense_bias", "dense_bias", "dense"]


def test_each_kind_of_convolution_goes_to_a_backend_that_can_run_it():
    cases = [
        ("native.conv2d_bias", nn.Conv2d(12, 12, 5, 2, 2, groups=12)),
        ("onednn.conv2d_bias", nn.Conv2d(12, 24, 3, groups=12)),
        ("onednn.conv2d_bias", nn.Conv2d(12, 6, 3, 2, 1, groups=3)),
        ("native.conv2d_bias", nn.Conv2d(12, 7, (2, 3), (2, 1), (3, 0), (1, 2))),
        ("native.conv2d_bias", nn.Conv2d(12, 1, 4, padding="same", padding_mode="reflect")),
        ("native.conv1d_bias", nn.Sequential(nn.Flatten(2), nn.Conv1d(12, 5, 3, 2, 1))),
        (None, nn.ConvTranspose2d(12, 12, 3)),
        (None, nn.Sequential(nn.Unflatten(1, (3, 4)), nn.Conv3d(3, 2, 3))),
    ]
    layers = [layer.requires_grad_(False) for _, layer in cases]
    net = checked(lambda x: [layer(x) for layer in layers], torch.randn(2, 12, 9, 10))
    assert offloaded(net) == [name for name, _ in cases if name]


def test_a_depthwise_layer_on_large_images_joins_its_pointwise_neighbours():
    def conv(*shape, **settings):
        layer = nn.Conv2d(*shape, **settings).requires_grad_(False)
        return nn.Sequential(layer, nn.ReLU6())

    def block(stride=1, kernel=1):
        return conv(8, 48, kernel), conv(48, 48, 3, stride, 1, groups=48), conv(48, 8, 1)

    whole, strided, shared, wide, small = block(), block(2), block(), block(kernel=2), block()

    def model(x):
        widened = shared[0](x)
        return [
            x + whole[2][0](whole[1](whole[0](x))),
            nn.Sequential(*strided)(x),
            (shared[2](shared[1](widened)), widened),
            nn.Sequential(*wide)(x),
            nn.Sequential(*small)(x[:, :, :20]),
        ]

    free = torch.export.Dim.DYNAMIC
    net = checked(model, torch.randn(2, 8, 57, 60), dynamic_shapes=[{0: free}])
    assert [name.count("+") + 1 for name in offloaded(net)] == [1, 3, 3, 2, 1, 2, 1, 1, 1]
    x = torch.randn(3, 8, 57, 60)
    x[1, 2, 30, 7] = math.nan
    assert_like_eager(net, model, x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_dtypes_stay_plain_aten(dtype):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).to(dtype)
    net = checked(model, torch.randn(2, 3, 6, 6, dtype=dtype))
    assert offloaded(net) == []


def test_live_weights_are_offloaded_and_never_stale():
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 200), nn.GELU()]
    model, x = nn.Sequential(*layers), torch.randn(4, 3, 10, 10)
    net = checked(model, x, freeze=False)
    assert offloaded(net) == ["onednn.conv2d_bias_relu", "native.dense_bias_gelu"]
    for parameter in model.parameters():
        parameter.data.mul_(-2)
    assert_like_eager(net, model, x)
    model.load_state_dict({k: v / 3 for k, v in model.state_dict().items()}, assign=True)
    assert_like_eager(net, model, x)


def test_batch_norm_folds_into_the_layer_before_it(backend):
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2)]
    layers += [nn.Flatten(), nn.Linear(512, 200), nn.BatchNorm1d(200), nn.SiLU()]
    net = checked(with_statistics(nn.Sequential(*layers)), torch.randn(4, 3, 10, 10))
    assert composites(net) == ["conv2d_bias_relu", "dense_bias_silu"]


def test_only_finite_constants_of_each_channel_fold():
    scale = torch.rand(6) + 1
    infinite = torch.tensor([1, 1, math.inf, 1, 1, 1])
    tails = [
        lambda c: ((c - scale.view(6, 1, 1)) / scale.view(6, 1, 1) * 3).relu(),
        lambda c: (c.permute(0, 2, 3, 1) * scale).relu(),
        lambda c: (c * scale).relu(),
        lambda c: (c * infinite.view(6, 1, 1)).relu(),
        lambda c: (scale.view(6, 1, 1) - c).relu(),
        lambda c: (c, (c * 3).relu()),
    ]
    net = checked(branches(F.conv2d, (6, 4, 1, 1), tails), torch.randn(2, 4, 6, 6))
    assert composites(net) == ["conv2d_bias_relu"] * 2 + ["conv2d_bias"] * 4


def test_arithmetic_that_needs_its_own_range_or_rounding_does_not_fold():
    w, rounder = [torch.eye(64) for _ in range(2)], 1.5 * 2**23

    def function(x):
        tiny = F.linear(x * 1e30, w[1]) * 1e-30 * 1e-16
        return F.linear(x, w[0]) + rounder - rounder, tiny.flip(0) * 1e16

    checked(function, torch.randn(64, 64))


def test_siblings_merge_where_the_depth_is_a_product_of_free_sizes():
    a, b = weight(64, 60), weight(64, 60)
    free = torch.export.Dim.DYNAMIC

    def function(x):
        return F.linear(x.flatten(1), a) * F.linear(x.flatten(1), b)

    net = checked(function, torch.randn(40, 6, 10), dynamic_shapes=[{1: free, 2: free}])
    assert composites(net) == ["dense_bias"]
    assert_like_eager(net, function, torch.randn(40, 5, 12))


def test_an_addend_whose_size_happens_to_be_one_is_broadcast():
    inputs = torch.randn(5, 64), torch.randn(128, 64), torch.randn(64, 64)
    shapes = [{0: torch.export.Dim.DYNAMIC}, None, None]
    checked(lambda c, a, b: torch.addmm(c[::8], a, b), *inputs, dynamic_shapes=shapes)


@pytest.mark.parametrize(("rows", "depth"), [(3, 4), (512, 64)])
def test_an_addend_that_is_larger_than_the_product_raises(rows, depth):
    w, bias = weight(1, depth), torch.randn(rows)
    x, addend = torch.randn(1, depth), torch.randn(rows, depth)
    for function in (lambda x: F.linear(x, w, bias), lambda x: addend.addmm(x, x.t() * x)):
        with pytest.raises(RuntimeError, match=r"expand|size"):
            opbridge.compile(function, x, freeze=True)(x)


def test_random_numbers_after_a_convolution_land_where_eager_puts_them():
    w, x = weight(8, 3, 3, 3), torch.randn(2, 3, 8, 8)

    def function(x):
        tokens = F.conv2d(x, w).flatten(2).transpose(1, 2)
        return tokens + torch.rand_like(tokens)

    results = []
    for run in (opbridge.compile(function, x, freeze=True), function):
        torch.manual_seed(0)
        results.append(run(x))
    torch.testing.assert_close(*results)


def test_an_empty_batch(backend):
    layers = [nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 200)]
    model = nn.Sequential(*layers)
    net = checked(model, torch.randn(2, 4, 10, 10), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert net(torch.randn(0, 4, 10, 10)).shape == (0, 200)


def test_a_shared_weight_is_not_scaled_for_one_of_its_readers():
    w = weight(4, 4, 1, 1)
    net = checked(lambda x: F.conv2d(F.conv2d(x, w) * 3, w), torch.randn(2, 4, 6, 6))
    assert composites(net) == ["conv2d", "conv2d"]


def test_siblings_merge_unless_that_costs_a_copy_or_a_stage(backend):
    w, bias = [weight(64, 64) for _ in range(6)], torch.randn(64)

    def function(x):
        layers = [F.linear(x, w[0], bias), F.linear(x, w[1]), F.linear(x, w[2], -bias)]
        heads = F.scaled_dot_product_attention(
            *(y.unflatten(2, (4, 16)).transpose(1, 2) for y in layers)
        )
        return heads, F.linear(x, w[3]), F.linear(x, w[4]).relu(), F.linear(x, w[5]).cumsum(1)

    net = checked(function, torch.randn(2, 40, 64))
    dense = [name for name in composites(net) if name != "attention"]
    assert dense == ["dense_bias", "dense", "dense_relu", "dense"]
    assert "dense_bias -> float32[80, 192]" in net.explain()


def test_attention_is_one_step():
    def function(q, k, v, mask):
        return [
            F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, :2], k, v, is_causal=True, scale=0.3),
            F.scaled_dot_product_attention(q[:, :2], k, v, mask[None]),
            F.scaled_dot_product_attention(q[:, :2], k, v, mask[:, None, None, 0] > 0),
            F.scaled_dot_product_attention(q[:, :2], k, v, mask[0] > 9),
        ]

    q, (k, v) = torch.randn(2, 4, 7, 24), torch.randn(2, 2, 2, 19, 24)
    net = checked(function, q, k, v, torch.randn(2, 7, 19))
    assert offloaded(net) == ["native.attention"] * 5


def test_pooling_is_right_in_ceil_mode_and_stays_where_indices_are_read():
    def function(x):
        return [
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 2, ceil_mode=True),
            F.max_pool2d(x, (3, 2), 3, 1, (2, 1), ceil_mode=True),
            F.max_pool2d(x, 2, return_indices=True),
        ]

    x = torch.randn(2, 5, 9, 11)
    x[0, 1, 4, 4], x[1, 0] = math.nan, -math.inf
    assert offloaded(checked(function, x)) == ["native.max_pool2d"] * 3
