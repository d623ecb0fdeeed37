"""What the tests of formulas share."""

import torch

import opbridge
from support import fresh_namespace

UNARY = "f(x: T[...]) -> (y: T[...])"


def formula(signature, function):
    return opbridge.formula(signature, namespace=fresh_namespace())(function)


def doubles(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def derivatives(function, inputs, order):
    """The results, and then gradients of a weighted sum of what came before, `order` times."""
    results = function(*inputs)
    found = [list(results) if isinstance(results, tuple) else [results]]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    for _ in range(order):
        terms = (y * torch.arange(y.numel()).view(y.shape).add(1).cos() for y in found[-1])
        total = sum(term.sum() for term in terms) + sum((x * x * 0).sum() for x in leaves)
        found.append(list(torch.autograd.grad(total, leaves, create_graph=True)))
    return found


def assert_same_derivatives(ours, theirs, inputs, order, **tolerances):
    found = (derivatives(function, inputs, order) for function in (ours, theirs))
    torch.testing.assert_close(*found, **tolerances)
