import json
import random

import pytest
import torch
import torch.nn.functional as F

from support.backends import checked, needs_native, transforms, weight

pytestmark = needs_native

FIRST, SECOND, GATE = (weight(8, 8, size, size) for size in (3, 3, 1))
SHAPE = (2, 8, 8, 8)


def first(x):
    return F.conv2d(x, FIRST, padding=1)


def second(x):
    return F.conv2d(x, SECOND, padding=1)


KEEP_THE_LAYOUT = [
    lambda y: y.flatten(2).softmax(2).view(SHAPE),
    lambda y: F.elu(y) * y,
    lambda y: y * F.conv2d(y.mean((2, 3), keepdim=True), GATE).sigmoid(),
    lambda y: F.interpolate(F.avg_pool2d(y, 2), scale_factor=2),
    lambda y: F.max_pool2d(F.pad(y, (1, 0, 0, 1)), 2, 1),
    lambda y: F.layer_norm(y.permute(0, 2, 3, 1), [8]).permute(0, 3, 1, 2),
    lambda y: y.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
]

OTHERS = [
    first,
    second,
    lambda y: y.cumsum(1) / 4,
    lambda y: y.transpose(1, 2),
    lambda y: y.transpose(2, 3).relu(),
    lambda y: torch.cat([y[:, 3:], -y[:, :3]], 1),
    lambda y: y.reshape(2, 2, 4, 8, 8).transpose(1, 2).reshape(SHAPE),
    lambda y: y[:1].expand(SHAPE),
    lambda y: y - y.amax(2, keepdim=True),
    lambda y: y.reshape(8, 2, 64).tanh().reshape(SHAPE),
]


def test_a_layout_passes_through_pointwise_ops_pooling_and_views():
    def function(x):
        y = first(x)
        for step in KEEP_THE_LAYOUT:
            y = second(step(y))
        return y

    # The last steps make eager's result channels-last too, so only the input is transformed.
    assert transforms(checked(function, torch.randn(SHAPE))) == 1


@pytest.mark.parametrize(
    ("function", "count"),
    [
        pytest.param(lambda x: (first(x) * second(x)).sum(), 1, id="one for both readers"),
        pytest.param(lambda x: F.elu(first(x)), 1, id="a pointwise op writes the output"),
        pytest.param(lambda x: second(first(x).cumsum(1)).sum(), 3, id="around a foreign op"),
        pytest.param(lambda x: (y := first(x), second(y).sum()), 2, id="an output is also read"),
        pytest.param(lambda x: first(x).flatten(2).mT.cumsum(1).sum(), 1, id="tokens of an image"),
    ],
)
def test_transforms_stand_only_where_they_are_needed(function, count):
    assert transforms(checked(function, torch.randn(SHAPE))) == count


def test_a_channels_last_caller_needs_no_transform():
    x = torch.randn(SHAPE).contiguous(memory_format=torch.channels_last)
    assert transforms(checked(lambda x: second(first(x)), x)) == 0


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_of_convolutions_and_views_match_eager(seed):
    def function(x):
        choices, values = random.Random(seed), [x]
        for _ in range(30):
            y = choices.choice(KEEP_THE_LAYOUT[1:] + OTHERS + [first] * 6)(
                choices.choice(values[-3:])
            )
            values.append(y + choices.choice(values) if choices.random() < 0.25 else y)
        return [y.contiguous() for y in choices.sample(values[1:], 4) + values[-1:]]

    checked(function, torch.randn(SHAPE) / 4)


def test_the_dump_holds_each_region_as_a_json_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_DUMP_DIR", str(tmp_path))
    bias, three = torch.randn(8), torch.tensor(3.0)

    def function(x, y):
        c = F.conv2d(x, FIRST, bias, 2, 1) + y
        return c * F.relu6(c + three) / 6

    checked(function, torch.randn(SHAPE), torch.randn(2, 8, 4, 4))
    (dump,) = tmp_path.glob("*-offload.txt")
    (region,) = (json.loads(line) for line in dump.read_text().splitlines() if '"nodes"' in line)
    assert [(node["op"], node["name"]) for node in region["nodes"]] == [
        ("input", "native_0_data"),
        ("const", "native_0_const_0"),
        ("const", "native_0_const_1"),
        ("input", "native_0_residual"),
        ("kernel", "native.conv2d_bias_add_hardswish"),
    ]
    attributes = region["nodes"][-1]["attrs"]
    assert (attributes["strides"], attributes["shape"]) == ([["2", "2"]], [[[2, 8, 4, 4]]])
    assert (region["heads"], region["node_row_ptr"]) == ([[4, 0, 0]], [0, 1, 2, 3, 4, 5])
