"""The ops that are traced in pieces keep their values and gradients, and need no Python to run."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from opbridge._compiler.decompositions import _NAMES, decompositions
from support.compiler import compile_traced, steps, trace

aten = torch.ops.aten


def statistics(w):
    return w.detach(), w.detach().abs()


def loss(x, weight, reduction):
    return F.cross_entropy(x, torch.arange(5) * 3, weight, ignore_index=6, reduction=reduction)


FUNCTIONS = {
    "norms": [
        lambda x, w: F.layer_norm(x + 1000, [19], w, w),
        lambda x, w: F.layer_norm(x, [5, 19]),
        lambda x, w: F.rms_norm(x, [19], w),
        lambda x, w: x.var(0) + torch.var_mean(x, correction=0)[1] * x.var(1, keepdim=True),
        lambda x, w: x.softmax(0) + x.log_softmax(1) + x.logsumexp(1, True),
        lambda x, w: aten._safe_softmax(x, 1),
        lambda x, w: (
            F.group_norm(x[:4].view(1, 4, 19), 2, w[:4], w[4:8]) + F.group_norm(x[None, :4], 1)
        ),
        lambda x, w: (
            F.group_norm(x[:4, :18].reshape(2, 3, 3, 4).permute(0, 3, 1, 2), 2, w[:4]) * w[0]
        ),
        *(
            lambda x, w, how=how: loss(x, None, how) + loss(x, w.detach().abs(), how)
            for how in ("mean", "sum", "none")
        ),
        lambda x, w: aten._native_batch_norm_legit(x, w, w, True, 0.1, 1e-5)[0],
        lambda x, w: aten._native_batch_norm_legit_no_training(x, w, w, *statistics(w), 0.1, 1)[0],
    ],
    "activations": [
        lambda x, w: F.elu(x) + F.mish(x) + F.softplus(x, 2) + F.silu(x) + F.leaky_relu(x),
        lambda x, w: F.hardswish(x * 3) + F.hardsigmoid(x * 3) + F.hardtanh(x) + F.relu(x),
        lambda x, w: F.gelu(x) + F.gelu(x, approximate="tanh") + F.threshold(x, 0.1, 2),
        lambda x, w: F.glu(x[:, 1:]) + x[:, :9].tanh().sigmoid(),
        lambda x, w: x.addcmul(x, w, value=2).addcdiv(x, w * w + 1).lerp(w, 0.3),
        lambda x, w: F.mse_loss(x, w.expand_as(x)),
        lambda x, w: aten.native_dropout_backward(x, x > w, 2),
    ],
}


def with_gradients(functions):
    def run(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = [function(*leaves) for function in functions]
        gradients = [torch.autograd.grad(y, leaves, y, materialize_grads=True) for y in outputs]
        return [y.detach() for y in outputs] + [each for pair in gradients for each in pair]

    return run


def listed_ops(traced):
    """The names of the graph's ops that are to be taken apart."""
    targets = (node.target for node in traced.graph.nodes)
    return {op.overloadpacket.__name__ for op in targets if op in decompositions()}


def test_every_listed_op_is_met_and_taken_apart():
    run = with_gradients(FUNCTIONS["norms"] + FUNCTIONS["activations"])
    inputs = torch.randn(5, 19), torch.randn(19)
    whole = make_fx(run, tracing_mode="fake")(*inputs)
    # Only a GPU's RMS norm is one op.
    wanted = {name for name in _NAMES.split() if "rms_norm" not in name}
    wanted |= {"var", "var_mean", "native_group_norm", "nll_loss_forward", "nll_loss_backward"}
    assert wanted - listed_ops(whole) == set()
    assert wanted & listed_ops(trace(run, *inputs)) == set()


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("norms", torch.float64, 1e-9),
        ("activations", torch.float32, 1e-5),
        ("activations", torch.bfloat16, 5e-2),
    ],
)
def test_values_and_gradients(family, dtype, tolerance):
    run = with_gradients(FUNCTIONS[family])
    inputs = torch.randn(5, 19, dtype=dtype), torch.randn(19, dtype=dtype)
    net = compile_traced(trace(run, *inputs))
    torch.testing.assert_close(list(net(*inputs)), run(*inputs), rtol=tolerance, atol=tolerance)
    assert not [step for step in steps(net) if step.startswith("prims::")]
