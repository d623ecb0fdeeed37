"""References in plain PyTorch, awkward layouts, and the comparison that the tests share."""

import torch
import torch.nn.functional as F

from opbridge import ops

SPECIAL_VALUES = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0]


def rotate_half(x):
    low, high = x.chunk(2, dim=-1)
    return torch.cat([-high, low], dim=-1)


def rms_norm(x, weight, eps=1e-6, offset=0.0):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight + offset)


def rope(x, cos, sin, unrotated=0):
    x, rest = x.split([x.shape[-1] - unrotated, unrotated], dim=-1)
    x = x * cos.unsqueeze(-3) + rotate_half(x) * sin.unsqueeze(-3)
    return torch.cat([x, rest.expand(*x.shape[:-1], -1)], -1)


def cross_entropy(logits, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    loss = F.cross_entropy(
        logits.reshape(target.numel(), logits.shape[-1]),
        target.flatten(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


REFERENCES = {
    "vadd": torch.add,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up, approximate="none": F.gelu(gate, approximate=approximate) * up,
    "rms_norm": rms_norm,
    "rope": rope,
    "cross_entropy": cross_entropy,
}


def _inside(x, shape, index):
    """The values of `x` as a view, amid NaN that would show any stray read."""
    fill = float("nan") if x.is_floating_point() else -1
    return x.new_full(shape, fill)[index].view(x.shape).copy_(x)


def _reversed_axes(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


LAYOUTS = {
    "compact": lambda x: x,
    "offset": lambda x: _inside(x, [x.numel() + 2], slice(1, -1)),
    "padded_rows": lambda x: _inside(
        x, [*x.shape[:-1], x.shape[-1] + 8], (..., slice(x.shape[-1]))
    ),
    "every_other": lambda x: _inside(x, [*x.shape, 2], (..., 0)),
    "reversed_axes": _reversed_axes,
}


def assert_matches(actual, exact, *, scale=None):
    """Allows one rounding to the result's type, and some to the type that it is computed in.

    Terms cancel, so those are relative to `scale`: by default the largest finite result.
    """
    if scale is None:
        scale = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
    stored = torch.finfo(actual.dtype)
    computed = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    torch.testing.assert_close(
        actual.double(),
        exact,
        rtol=stored.eps / 2,
        atol=16 * computed.eps * scale + stored.smallest_normal * stored.eps,
        equal_nan=True,
    )


def check(name, *arguments, gradients=2, layout=LAYOUTS["compact"], scale=None):
    """Compare the op's result, and the gradients of its first arguments, with float64 PyTorch."""

    def prepare(convert):
        return [
            convert(x).detach().requires_grad_(index < gradients) if torch.is_tensor(x) else x
            for index, x in enumerate(arguments)
        ]

    ours = prepare(layout)
    theirs = prepare(lambda x: x.double() if x.is_floating_point() else x)
    actual, exact = getattr(ops, name)(*ours), REFERENCES[name](*theirs)
    assert actual.dtype == arguments[0].dtype
    assert_matches(actual, exact, scale=scale)
    if gradients == 0:
        return
    upstream = torch.randn_like(actual)
    grads = torch.autograd.grad(
        actual, ours[:gradients], layout(upstream) if actual.dim() else upstream
    )
    exact_grads = torch.autograd.grad(exact, theirs[:gradients], upstream.double())
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_matches(grad, exact_grad, scale=scale)
