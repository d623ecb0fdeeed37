"""Fake tensors, torch.compile and torch.export."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from support import compiled, leaf


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("kept", lambda: (leaf(2, 3),)),
        ("mul", lambda: (leaf(2, 1, 3), leaf(4, 1))),
        ("affine", lambda: (leaf(2, 3), leaf(3), 0.5)),
        ("affine", lambda: (leaf(2, 3), None)),
        ("square_and_slope", lambda: (leaf(3),)),
        ("accumulate_", lambda: (torch.zeros(3), torch.ones(3))),
    ],
)
def test_opcheck(calculus, op, arguments):
    results = torch.library.opcheck(getattr(torch.ops.calculus, op).default, arguments())
    assert set(results.values()) == {"SUCCESS"}
    assert torch.Tag.pt2_compliant_tag in getattr(torch.ops.calculus, op).default.tags


@pytest.mark.parametrize(
    "x", [torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.ones(3, 4).t()]
)
def test_fake_and_real_strides_match(calculus, x):
    with FakeTensorMode() as mode:
        fake = calculus.square(mode.from_tensor(x))
    assert fake.stride() == calculus.square(x).stride()


def test_fake_calls_are_checked(calculus):
    with pytest.raises(RuntimeError, match=r"'bias' has shape \[4\], but D is 3 \(from 'x'"):
        calculus.affine(torch.ones(2, 3, device="meta"), torch.ones(4, device="meta"))


def test_inductor_trains_on_one_graph_for_all_shapes(calculus):
    def model(x, bias):
        return calculus.kept(calculus.affine(x.t().sin(), bias, scale=0.5)).sum()

    counter = CompileCounterWithBackend("inductor")
    fast = compiled(model, counter, dynamic=True)
    for shape in [(3, 5), (4, 7), (9, 2)]:
        inputs = leaf(*shape), leaf(shape[0])
        eager = (0.5 * inputs[0].t().sin() + inputs[1]).square().sum()
        assert_close(torch.autograd.grad(fast(*inputs), inputs), torch.autograd.grad(eager, inputs))
    assert counter.frame_count == 1


def test_inductor_keeps_two_writes(layouts):
    def model(a, b, x):
        layouts.fill_two(a, b[1:], x + 1)
        return a + b[1:]

    a, b = torch.zeros(2), torch.zeros(3)
    assert compiled(model, "inductor")(a, b, torch.ones(2)).tolist() == [6, 6]
    assert (a.tolist(), b.tolist()) == ([2, 2], [0, 4, 4])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_missing_backward_compiles_and_then_raises(calculus, backend):
    loss = compiled(lambda x: (calculus.no_rule(x) + x).sum(), backend)(leaf(2))
    with pytest.raises(RuntimeError, match=r"calculus::no_rule: .* has no backward"):
        loss.backward()


def test_a_length_passed_as_an_int_does_not_recompile(calculus):
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x, length: calculus.per_item(x, length), counter)
    for length in range(2, 41):
        assert_close(fast(torch.ones(length), length), torch.full([length], 1 / length))
    assert counter.frame_count <= 2


def test_solved_extents_stay_symbolic(layouts):
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: layouts.evens(x) + 1, counter, dynamic=True)
    for width in (5, 9, 21):
        assert fast(torch.arange(float(width))).tolist() == list(range(1, width + 1, 2))
    assert counter.frame_count == 1
    with pytest.raises(RuntimeError, match="no whole D"):
        fast(torch.ones(6))


def test_sizes_that_depend_on_data(calculus):
    def model(x):
        return calculus.mul(x[x > 0], x[x > 0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(model)(torch.tensor([2.0, -1, 3])).tolist() == [4, 9]


def test_compiling_the_entry_and_a_transform(calculus):
    x = torch.tensor([1.0, 2.0])
    assert compiled(calculus.square)(x).tolist() == [1, 4]
    assert compiled(torch.vmap(torch.func.grad(calculus.square)))(x).tolist() == [2, 4]


def test_rebinding_an_op_recompiles(calculus):
    holder = type("Holder", (), {})()
    fast = compiled(lambda x: holder.op(x))
    holder.op = calculus.square
    assert fast(torch.tensor(2.0)).item() == 4
    holder.op = calculus.cube
    assert fast(torch.tensor(2.0)).item() == 8


class Model(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


def targets(graph):
    return [node.target for node in graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("strict", [False, True])
def test_export(calculus, strict):
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(
        Model(calculus.kept), (torch.ones(3, 2),), dynamic_shapes=shapes, strict=strict
    )
    assert targets(program.graph) == [torch.ops.calculus.kept.default]
    stored = io.BytesIO()
    torch.export.save(program, stored)
    x = leaf(7, 2)
    torch.export.load(stored).module()(x).sum().backward()
    assert_close(x.grad, 2 * x)


def test_symbolic_trace(calculus):
    traced = torch.fx.symbolic_trace(Model(calculus.square))
    assert targets(traced.graph) == [torch.ops.calculus.square.default]
