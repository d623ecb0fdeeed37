"""Every overload in the op table, called directly with each kind of argument, is generated code."""

import itertools
import re

import pytest
import torch

from opbridge import _native
from support.compiler import compile_traced, steps, trace
from support.cuda_emulator import check_cuda_kernels, needs_nvrtc

OVERLOADS = sorted(set(_native.table_ops()))
#: The values to try for an argument that is no plain tensor, by its name.
CHOICES = {
    "alpha": [1, 3],
    "approximate": ["none", "tanh"],
    "exponent": [1, 2, 3, 0.5, -0.5, -1, -2],
    "max_val": [0.5],
    "negative_slope": [0.25],
    "rounding_mode": [None, "trunc", "floor"],
    "size": [[3, 3]],
}


def moving_arguments(overload, x, y, at):
    """For an op that moves data. `x` and `y` are 3 by 3, and `at` holds two positions."""
    if found := re.search(r"(pad|nearest|exact)(\d)d", overload):
        rank = int(found[2])
        image = x[:2, :2].expand(*[2] * rank, 2, 2)
        return [image, [1] * 2 * rank if found[1] == "pad" else [4] * rank]
    return {
        "arange": [5],
        "arange.start": [2, 5],
        "arange.start_step": [9, 2, -2],
        "cat": [[x, y], 1],
        "stack": [[x, y], 1],
        "flip": [x, [1]],
        "roll": [x, [1], [1]],
        "repeat": [x, [2, 1, 2]],
        "constant_pad_nd": [x, [1, -1, 0, 2], 1],
        "tril": [x],
        "triu": [x, 1],
        "slice_scatter": [x, y[:2], 0, 0, 3, 2],
        "select_scatter": [x, y[0], 1, -1],
        "embedding": [x, at],
        "gather": [x, 1, at[None]],
        "index.Tensor": [x, [None, at]],
        "_unsafe_index.Tensor": [x, [at]],
        "index_select": [x, 1, at],
        "index_copy": [x, 0, at, y[:2]],
        "index_put": [x, [at], y[0]],
    }.get(overload.removeprefix("aten::"))


def operands(dtype, device):
    x, y, z = (torch.randn(3, 3, 3, generator=torch.Generator().manual_seed(0)) * 2).unbind()
    return [
        x.to(device, dtype),
        y.to(device, dtype),
        z.to(device, dtype),
        torch.tensor([2, 0], device=device),
        x.to(device) > z.to(device),
    ]


def choices(op, argument, tensors, mask):
    name, kind = argument.name, str(argument.real_type)
    if name in ("mask", "condition"):
        return [mask]
    if name == "dim":
        return [1 if kind == "int" else [1]]
    if name == "device":
        return [mask.device]
    if (
        name in CHOICES
        and "Tensor" not in kind
        and (name, op.overloadpacket) != ("alpha", torch.ops.aten.addmm)
    ):
        return CHOICES[name]
    if "Tensor" in kind:
        x = next(tensors)
        value = x[0, 0] if name == "value" else x[None] if "bmm" in op.name() else x
    elif name in ("min", "max") or not argument.has_default_value():
        value = True if "bitwise" in op.name() else 1 if name == "max" else -1
    else:
        return [argument.default_value]
    return [value, None] if name in ("min", "max") and argument.has_default_value() else [value]


def results(overload, *inputs):
    packet, _, name = overload.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, packet), name or "default")
    if given := moving_arguments(overload, inputs[0], inputs[1], inputs[3]):
        on_device = {"device": inputs[0].device} if packet == "arange" else {}
        yield op(*given, **on_device)
        return
    arguments, tensors = op._schema.arguments, iter(inputs)
    for values in itertools.product(
        *(choices(op, each, tensors, inputs[-1]) for each in arguments)
    ):
        if not packet.startswith("clamp") or any(value is not None for value in values[1:]):
            yield op(**{each.name: value for each, value in zip(arguments, values, strict=True)})


def traced_calls(dtype, device):
    """Also gives the function and its inputs."""
    names = [name for name in OVERLOADS if ("bitwise" in name) != dtype.is_floating_point]
    # The compiler makes the ops in place of those that write a copy. Only export keeps `.vec`.
    names = [name.removesuffix("_").removesuffix(".vec") for name in names]

    def run(*inputs):
        return [y for overload in names for y in results(overload, *inputs)]

    inputs = operands(dtype, device)
    traced = trace(run, *inputs)
    called = {getattr(node.target, "name", str)() for node in traced.graph.nodes}
    assert sorted(set(names) - called) == [], "tracing changed these calls into others"
    return traced, run, inputs


DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool])


@pytest.fixture(autouse=True)
def _keep_every_call(monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "fold_constants,common_subexpressions")


@DTYPES
def test_each_overload_is_fused(dtype, device):
    traced, run, inputs = traced_calls(dtype, device)
    net = compile_traced(traced)
    torch.testing.assert_close(list(net(*inputs)), run(*inputs), equal_nan=True)
    assert [step for step in steps(net) if step.startswith("aten::")] == []
    assert {node.op for node in net.graph.nodes if "aten" in str(node.target)} == set()


@needs_nvrtc
@DTYPES
def test_each_overload_has_cuda(dtype):
    traced, run, inputs = traced_calls(dtype, "cpu")
    checked = []

    def compare(got, wanted, name):
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda text: f"{name}: {text}")
        checked.extend(wanted)

    check_cuda_kernels(traced, inputs, compare)
    assert len(checked) == len(run(*inputs))
