"""Formulas under compilers, in bundles, in ONNX, and redefined."""

import copy
import json
import os
import types

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import opbridge
from support import compiled, fresh_namespace, python_calls, run_python
from support.formulas import UNARY, formula


def wave(x, shift):
    return (x + shift).sin() * x


def model_with_wave():
    op = formula("(x: T[...], shift: float = 0.5) -> (y: T[...])", wave)
    return (lambda x: op(x.exp()).relu()), (lambda x: wave(x.exp(), 0.5).relu())


def test_it_fuses_under_inductor():
    (ours, theirs), x = model_with_wave(), torch.randn(8)
    result, (code,) = run_and_get_code(torch.compile(ours, fullgraph=True), x)
    assert_close(result, theirs(x))
    assert code.count("async_compile.cpp") == 1
    assert "wave.default(" not in code


def test_a_bundle_has_one_kernel_and_needs_none_of_its_python(tmp_path):
    (ours, theirs), x = model_with_wave(), torch.arange(4.0)
    net = opbridge.compile(ours, x)
    assert len(net.profile(x).nodes) == 1
    net.save(tmp_path / "wave.opb")
    code = """
        import sys, opbridge, torch
        print(opbridge.load_graph(sys.argv[1])(torch.arange(4.0)).tolist())
    """
    assert_close(torch.tensor(json.loads(run_python(code, tmp_path / "wave.opb"))), theirs(x))


def test_the_backend_trains_through_it_with_free_sizes():
    ours, theirs = model_with_wave()
    fast = compiled(ours, "opbridge", dynamic=True)
    for x in torch.randn(5, requires_grad=True), torch.randn(9, requires_grad=True):
        assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fast, theirs)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_only_pytorchs_ops(strict):
    (ours, theirs), x, module = model_with_wave(), torch.randn(3), torch.nn.Module()
    module.forward = ours
    program = torch.export.export(torch.nn.Sequential(module), (x,), strict=strict)
    assert "wave" not in " ".join(str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), theirs(x))


@pytest.mark.parametrize("way", ["module", "program", "torchscript"])
def test_onnx(way, calculus, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    calculus.square.formula(lambda x: x * x)
    ours, _ = model_with_wave()

    class Model(torch.nn.Module):
        def forward(self, x):
            return opbridge.ops.rms_norm(calculus.square(ours(x)) + 1, x[0])

    model, x, path = Model().eval(), torch.randn(2, 4), tmp_path / "model.onnx"
    given = torch.export.export(model, (x,)) if way == "program" else model
    torch.onnx.export(
        given, (x,), path, input_names=["x"], dynamo=way != "torchscript", verbose=False
    )
    x = torch.randn(2, 4)
    (result,) = reference.ReferenceEvaluator(str(path)).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(result), model(x))


def in_onnx(function, inputs, dynamic_shapes):
    reference = pytest.importorskip("onnx.reference")

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return function(x, w)

    program = torch.onnx.export(
        Model().eval(), inputs, dynamic_shapes=dynamic_shapes, verbose=False
    )
    evaluator = reference.ReferenceEvaluator(program.model_proto)
    return lambda x, w: evaluator.run(None, {"x": x.numpy(), "w": w.numpy()})[0].tolist()


def test_onnx_checks_the_sizes_that_broadcast_took_to_be_equal():
    signature = "mean(x: T[...], w: T[...]) -> (y: T[]) @broadcast"
    mean = formula(signature, lambda x, w: (x * w).sum() / w.sum())
    run = in_onnx(mean, (torch.ones(3, 2), torch.ones(3, 2)), [{0: "a"}, {0: "b"}])
    assert run(torch.ones(4, 2), torch.ones(4, 2)) == 1
    with pytest.raises(ValueError, match="dimensions"):
        run(torch.ones(4, 2), torch.ones(1, 2))


def test_onnx_refuses_a_branch_on_a_size_that_varies():
    op = formula("f(x: T[N], w: T[]) -> (y: T[N])", lambda x, w: x * (2 if x.shape[0] > 0 else w))
    inputs = torch.ones(4), torch.ones(())
    with pytest.raises(RuntimeError, match="branches on a size that varies"):
        in_onnx(op, inputs, [{0: "n"}, None])
    guarded = formula("f(x: T[N], w: T[]) -> (y: T[N])", lambda x, w: x / max(x.shape[0], 1))
    with pytest.raises(RuntimeError, match="branches on a size that varies"):
        in_onnx(guarded, inputs, [{0: "n"}, None])
    run = in_onnx(op, inputs, [{0: torch.export.Dim("n", min=1)}, None])
    assert run(torch.ones(3), torch.ones(())) == [2, 2, 2]


@pytest.mark.parametrize(
    "compiler",
    [lambda f, _: f, lambda f, _: compiled(f), opbridge.compile],
    ids=["eager", "torch", "opbridge"],
)
def test_inputs_are_contiguous_and_apart_wherever_it_runs(compiler):
    def function(a, b):
        a.view(-1).add_(b.view(-1))
        return a * b

    op, x = formula("(a: mut T[M, N], b: T[M, N]) -> (y: T[M, N])", function), torch.rand(2, 3).t()
    old = x.clone()
    assert_close(compiler(lambda x: op(x, x), x)(x), 2 * old * old)
    assert_close(x, 2 * old)


def callers_of(op):
    x, layer = torch.ones(2), torch.nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.eye(2), torch.zeros(2)
    by_name = op._overload.overloadpacket
    return [
        op,
        by_name,
        formula(UNARY, lambda x: by_name(x) + 0),
        compiled(lambda x: by_name(x)),
        opbridge.compile(lambda x: op(layer(x)), x),
        opbridge.compile(lambda x: op(x), x, freeze=True),
        compiled(opbridge.compile(lambda x: op(x), x)),
    ]


def test_redefining_reaches_every_caller():
    define, x = opbridge.formula(UNARY, namespace=fresh_namespace()), torch.ones(2)
    callers = callers_of(define(lambda x: x * 2))
    assert [call(x)[0] for call in callers] == [2] * len(callers)
    define(lambda x: x * 3)
    assert [call(x)[0] for call in callers] == [3] * len(callers)
    x.requires_grad_()
    assert [torch.autograd.grad(call(x)[0], x)[0][0] for call in callers[:5]] == [3] * 5


def test_a_changed_setting_reaches_every_caller():
    settings, x = types.SimpleNamespace(scales=[2.0]), torch.ones(2)
    callers = callers_of(formula(UNARY, lambda x: x * settings.scales[0]))
    assert [call(x)[0] for call in callers] == [2] * len(callers)
    settings.scales[0] = 3.0
    assert [call(x)[0] for call in callers[::-1]] == [3] * len(callers)


SCALE = 2.0


def helper(x):
    return x * SCALE


def test_globals_closures_and_helpers_are_followed(monkeypatch):
    shift, x = 0.0, torch.ones(2, requires_grad=True)
    op = formula(UNARY, lambda x: helper(x) + shift)
    pending = op(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert op(x)[0] == 3
    shift = 1.0
    assert op(x)[0] == 4
    monkeypatch.setitem(globals(), "helper", torch.neg)
    assert op(x)[0] == 0
    with pytest.raises(RuntimeError, match="has changed since the forward ran"):
        pending.sum().backward()


def test_attributes_and_sets_are_followed_and_a_harmless_change_costs_one_call():
    class Settings:
        scale = 2.0

    settings, flags, x = Settings(), {"plain"}, torch.ones(2)
    op = formula(
        UNARY, lambda x: x * settings.scale * getattr(settings, "gain", 1) + ("shift" in flags)
    )
    assert op(x)[0] == 2
    settings.scale = 3.0
    assert op(x)[0] == 3
    settings.gain = 2
    assert op(x)[0] == 6
    flags.symmetric_difference_update({"plain", "shift"})
    assert op(x)[0] == 7
    settings.unread = 1
    assert "trace" not in python_calls(lambda: op(x))
    assert python_calls(lambda: op(x)) == ["__getitem__", "<lambda>"]  # Those compare the set.


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * -SCALE)


def test_what_only_a_backward_reads_is_followed(monkeypatch):
    x = torch.ones(2, requires_grad=True)
    op, net = (
        formula(UNARY, lambda x: Reversal.apply(x)),
        opbridge.compile(lambda x: Reversal.apply(x), x),
    )
    assert [torch.autograd.grad(call(x)[0], x)[0][0] for call in (op, net)] == [-2, -2]
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert torch.autograd.grad(op(x)[0], x)[0][0] == -5
    y = net(x)
    with pytest.raises(RuntimeError, match="has changed since it was compiled"):
        y.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_a_custom_backward_and_a_bundle_still_needs_no_python(strict, tmp_path):
    op, module = formula(UNARY, lambda x: Reversal.apply(x)), torch.nn.Module()
    module.forward, x = (lambda x: op(x)), torch.ones(2, requires_grad=True)
    program = torch.export.export(torch.nn.Sequential(module), (x,), strict=strict)
    for each in program, program.run_decompositions():
        assert torch.autograd.grad(each.module()(x).sum(), x)[0].tolist() == [-2, -2]
    opbridge.compile(module, x).save(tmp_path / "reversal.opb")


def test_hooks_and_the_environment_are_followed(monkeypatch):
    layer, x = torch.nn.Identity(), torch.ones(2)
    op = formula(UNARY, lambda x: layer(x) * float(os.environ.get("TEST_GAIN", "1")))
    assert op(x)[0] == 1
    layer.register_forward_hook(lambda module, inputs, y: y + 1)
    assert op(x)[0] == 2
    monkeypatch.setenv("TEST_GAIN", "3")
    assert op(x)[0] == 6


def test_a_graph_with_the_old_formula_gets_no_derivative_of_the_new_one():
    define, x = opbridge.formula(UNARY, namespace=fresh_namespace()), torch.ones(2).requires_grad_()
    op = define(lambda x: x * 2)
    net = opbridge.compile(lambda x: op(x), x)
    twin, pending = copy.deepcopy(net), net(x)
    define(lambda x: x * 3)
    for y in pending, twin(x):
        assert y[0] == 2
        with pytest.raises(RuntimeError, match="has been redefined"):
            y.sum().backward()


def test_a_frozen_graph_with_weights_asks_to_be_compiled_again():
    define, layer = opbridge.formula(UNARY, namespace=fresh_namespace()), torch.nn.Linear(2, 2)
    op = define(lambda x: x * 2)
    net = opbridge.compile(lambda x: op(layer(x)), torch.ones(2), freeze=True)
    define(lambda x: x * 3)
    with pytest.raises(RuntimeError, match=r"has been redefined.*Compile the model again"):
        net(torch.ones(2))


def test_the_disk_cache_knows_the_formula():
    code = """
        import sys, opbridge, torch
        SCALE = float(sys.argv[1])
        op = opbridge.formula("f(x: T[N]) -> (y: T[N])", namespace="mine")(lambda x: x * SCALE)
        print(torch.compiler.config.cache_key_tag)
    """
    first, other, again = (run_python(code, scale) for scale in (2, 3, 2))
    assert first == again != other
