"""Formulas, Python kernels and trained graphs, beside eager PyTorch, Inductor and custom_op."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import opbridge
from harness import compare, print_table, run_parts

SIGNATURE = "(x: T[..., D], up: T[..., D], a: T[D], shift: float = 0.25) -> (y: T[..., D]) @rowwise"


def gated(x: Tensor, up: Tensor, a: Tensor, shift: float = 0.25) -> Tensor:
    return F.silu(x * a + shift) * torch.tanh(up)


def gated_op() -> Any:
    return opbridge.formula(SIGNATURE, namespace="timed")(gated)


def inputs(*shape: int, requires_grad: bool = False) -> list[Tensor]:
    return [torch.randn(each, requires_grad=requires_grad) for each in (shape, shape, shape[-1:])]


def report(
    title: str,
    unit: float,
    contestants: Mapping[str, Callable[[], Any]],
    unchecked: Sequence[str] = (),
) -> None:
    """The first contestant is ours. All but those ``unchecked`` must give its results."""
    ours, *others = contestants
    for name in set(others) - set(unchecked):
        torch.testing.assert_close(contestants[name](), contestants[ours](), rtol=2e-3, atol=2e-3)
    times = compare(contestants, rounds=25)
    rows = ([name, time / unit, time / times[ours]] for name, time in times.items())
    print_table(title, ["", "Time", f"Over {ours}"], rows)


def warm_call() -> None:
    op, inductor, (x, up, a) = gated_op(), torch.compile(gated), inputs(16)
    contestants = {
        "a formula": lambda: op(x, up, a, 0.5),
        "torch.mul": lambda: torch.mul(x, up),
        "eager": lambda: gated(x, up, a, 0.5),
        "torch.compile": lambda: inductor(x, up, a, 0.5),
    }
    report("A call on 16 elements (us)", 1e-6, contestants, ["torch.mul"])


def derivatives() -> None:
    leaves, seed = inputs(2048, 1024, requires_grad=True), torch.randn(2048, 1024)

    def first(function: Any) -> Any:
        return torch.autograd.grad(function(*leaves), leaves, seed)

    def second(function: Any) -> Any:
        (slope,) = torch.autograd.grad(function(*leaves), leaves[0], seed, create_graph=True)
        return torch.autograd.grad(slope, leaves, seed)

    functions = {"a formula": gated_op(), "eager": gated, "Inductor": torch.compile(gated)}
    report(
        "Both passes, 2M elements (ms)",
        1e-3,
        {name: partial(first, f) for name, f in functions.items()},
    )
    del functions["Inductor"]  # It refuses a second derivative.
    report(
        "A second derivative, 2M elements (ms)",
        1e-3,
        {name: partial(second, f) for name, f in functions.items()},
    )


class Burgers(nn.Module):
    """How far a network is from solving u_t + u u_x = 0.01 u_xx, at points (t, x)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.Tanh())]
        self.u = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        u = self.u(points)[:, 0]
        (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (bends,) = torch.autograd.grad(slopes[:, 1].sum(), points, create_graph=True)
        loss: Tensor = (slopes[:, 0] + u * slopes[:, 1] - 0.01 * bends[:, 1]).square().mean()
        return loss


def _step(call: Callable[[Tensor], Tensor], weights: Sequence[Tensor], points: Tensor) -> Any:
    loss = call(points)
    return loss.detach(), torch.autograd.grad(loss, weights)


def _traced_step(model: nn.Module, points: Tensor) -> Callable[[], Any]:
    """What an expert does today: traces the whole step, and hands that graph to Inductor."""

    def step(weights: dict[str, Tensor], points: Tensor) -> Any:
        leaves = {name: x.detach().requires_grad_() for name, x in weights.items()}
        return _step(
            partial(torch.func.functional_call, model, leaves), list(leaves.values()), points
        )

    weights = {name: x.detach() for name, x in model.named_parameters()}
    return partial(torch.compile(make_fx(step)(weights, points), dynamic=False), weights, points)


def inner_derivatives() -> None:
    for count, width in (256, 32), (4096, 64):
        model, points = Burgers(width), torch.rand(count, 2)
        weights = list(model.parameters())
        contestants: dict[str, Callable[[], Any]] = {
            "opbridge.compile": partial(_step, opbridge.compile(model, points), weights, points),
            "eager": partial(_step, model, weights, points),
            "make_fx with Inductor": _traced_step(model, points),
        }
        report(
            f"A step with inner derivatives, {count} points, width {width} (ms)", 1e-3, contestants
        )


def time_first_call(name: str) -> None:
    """Prints seconds. PyTorch's tracer and compilers are imported, but have not run."""
    import torch._inductor.compile_fx

    given: list[Any] = inputs(64, 64)
    start = time.perf_counter()
    result = (gated_op() if name == "a formula" else torch.compile(gated))(*given)
    print(time.perf_counter() - start)
    torch.testing.assert_close(result, gated(*given))


def first_call() -> None:
    def seconds(name: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            folders = dict.fromkeys(
                ["OPBRIDGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], cache
            )
            code = "import formulas, sys; formulas.time_first_call(sys.argv[1])"
            command = [sys.executable, "-c", code, name]
            return float(
                subprocess.check_output(command, env=os.environ | folders, cwd=sys.path[0])
            )

    names = "a formula", "Inductor"
    runs = zip(*([seconds(name) for name in names] for _ in range(3)), strict=True)
    print_table(
        "The first call, with empty caches (s)",
        ["", "Time"],
        zip(names, map(statistics.median, runs), strict=True),
    )


def python_kernel() -> None:
    @opbridge.kernel("(x: T[...]) -> (y: T[...])", namespace="timed")
    def negate(x: Tensor, y: Tensor) -> None:
        torch.neg(x, out=y)

    def plain(x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        torch.neg(x, out=y)
        return y

    custom, x = torch.library.custom_op("timed::custom", plain, mutates_args=()), torch.randn(16)
    contestants = {
        "opbridge.kernel": lambda: negate(x),
        "no op": lambda: plain(x),
        "custom_op": lambda: custom(x),
    }
    report("A Python kernel on 16 elements (us)", 1e-6, contestants)


if __name__ == "__main__":
    run_parts(__doc__, warm_call, derivatives, inner_derivatives, first_call, python_kernel)
