"""The ops that are traced in pieces keep their values and gradients, and need no Python to run."""

import pytest
import torch
import torch.nn.functional as F

from support.compiler import compile_traced, steps, trace

FUNCTIONS = {
    "norms": [
        lambda x, w: F.layer_norm(x + 1000, [19], w, w),
        lambda x, w: F.layer_norm(x, [5, 19]),
        lambda x, w: F.rms_norm(x, [19], w),
        lambda x, w: x.var(0) + torch.var_mean(x, correction=0)[1] * x.var(1, keepdim=True),
        lambda x, w: x.softmax(0) + x.log_softmax(1) + x.logsumexp(1, True),
    ],
    "activations": [
        lambda x, w: F.elu(x) + F.mish(x) + F.softplus(x, 2) + F.silu(x) + F.leaky_relu(x),
        lambda x, w: F.hardswish(x * 3) + F.hardsigmoid(x * 3) + F.hardtanh(x) + F.relu(x),
        lambda x, w: F.gelu(x) + F.gelu(x, approximate="tanh") + F.threshold(x, 0.1, 2),
        lambda x, w: F.glu(x[:, 1:]) + x[:, :9].tanh().sigmoid(),
        lambda x, w: x.addcmul(x, w, value=2).addcdiv(x, w * w + 1).lerp(w, 0.3),
        lambda x, w: F.mse_loss(x, w.expand_as(x)),
    ],
}


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("norms", torch.float64, 1e-9),
        ("activations", torch.float32, 1e-5),
        ("activations", torch.bfloat16, 5e-2),
    ],
)
def test_values_and_gradients(family, dtype, tolerance):
    def run(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = [function(*leaves) for function in FUNCTIONS[family]]
        gradients = [torch.autograd.grad(y, leaves, y, materialize_grads=True) for y in outputs]
        return [y.detach() for y in outputs] + [each for pair in gradients for each in pair]

    inputs = torch.randn(5, 19, dtype=dtype), torch.randn(19, dtype=dtype)
    net = compile_traced(trace(run, *inputs))
    torch.testing.assert_close(list(net(*inputs)), run(*inputs), rtol=tolerance, atol=tolerance)
    assert not [step for step in steps(net) if step.startswith("prims::")]
