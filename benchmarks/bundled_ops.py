"""The bundled ops, forward and backward, against eager PyTorch, Inductor and Liger.

"Copy" is the time that `Tensor.copy_` takes to move as many bytes as the op must read and write.
Liger takes part on CUDA, if it is installed.
"""

import argparse
import importlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness import Work, compare, pin_allocator, print_machine, print_table, synchronizer
from opbridge import ops

Shape = tuple[int, ...]

SHAPES: dict[str, dict[str, list[Shape]]] = {
    "cpu": {
        "rms_norm": [(2048, 1024), (2001, 1027), (4096, 4096)],
        "swiglu": [(1500, 1400), (1501, 1399), (4096, 4096)],
        "geglu": [(1500, 1400), (4096, 4096)],
        "add_rms_norm": [(2048, 1024)],
        "cross_entropy": [(2048, 1001), (250, 30000), (256, 50257)],
        "rope": [(4, 16, 512, 64)],
        "vadd": [(2048, 1024)],
        "adamw_step_": [(2048, 1024)],
    },
    # Far larger than the L2 cache, and long enough to hide the time spent in Python.
    "cuda": {
        "rms_norm": [(262144, 1024), (65536, 4096), (65536, 4099)],
        "swiglu": [(16384, 11008), (16383, 11007)],
        "geglu": [(16384, 11008)],
        "add_rms_norm": [(65536, 4096)],
        "cross_entropy": [(16384, 32000), (8192, 50257)],
        "rope": [(16, 32, 4096, 128)],
        "vadd": [(65536, 4096)],
        "adamw_step_": [(32768, 4096)],
    },
}

LIGER_OPS = ("rms_norm", "swiglu", "cross_entropy", "rope")


@dataclass
class Case:
    reference: Callable[..., Any]
    arguments: Sequence[Tensor]
    #: How many times a tensor the size of the first argument must be read or written.
    passes: int


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def make_case(name: str, shape: Shape, dtype: torch.dtype) -> Case:
    def leaf(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=dtype, requires_grad=True)

    if name == "rms_norm":
        return Case(rms_norm, [leaf(*shape), leaf(shape[-1])], passes=5)
    if name == "add_rms_norm":
        return Case(add_rms_norm, [leaf(*shape), leaf(*shape), leaf(shape[-1])], passes=8)
    if name in ("swiglu", "geglu"):
        return Case(swiglu if name == "swiglu" else geglu, [leaf(*shape), leaf(*shape)], passes=8)
    if name == "cross_entropy":
        return Case(F.cross_entropy, [leaf(*shape), torch.randint(shape[1], shape[:1])], passes=3)
    if name == "rope":
        batch, heads, length, width = shape
        angles = torch.randn(length, width // 2, dtype=dtype).repeat(1, 2)
        x = leaf(batch, length, heads, width).transpose(1, 2)
        return Case(rope, [x, angles.cos(), angles.sin()], passes=4)
    # Forward only: PyTorch's own backward of an addition moves nothing.
    return Case(torch.add, list(torch.randn(2, *shape, dtype=dtype)), passes=3)


def check(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for result, wanted in zip(actual, expected, strict=True):
        error = (result - wanted).abs().max() / wanted.abs().max()
        if not error <= max(4 * torch.finfo(result.dtype).eps, 1e-4):
            raise AssertionError(f"a result is off by {error:.2g} of the largest value")


def results_of(function: Callable[..., Any], arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    result = function(*arguments)
    return result if isinstance(result, tuple) else [result]


def step(
    function: Callable[..., Any], arguments: Sequence[Tensor], upstream: Tensor
) -> Sequence[Tensor]:
    results = results_of(function, arguments)
    if leaves := [x for x in arguments if x.requires_grad]:
        return [*results, *torch.autograd.grad(results, leaves, [upstream] * len(results))]
    return results


def find_liger(device: str) -> ModuleType | None:
    """Liger's functions, if they can run. One that cannot be imported is reported and left out."""
    if device != "cuda" or find_spec("liger_kernel") is None:
        return None
    try:
        return importlib.import_module("liger_kernel.transformers.functional")
    except Exception:
        traceback.print_exc()
        return None


def liger_rope(liger: ModuleType, case: Case, upstream: Tensor, expected: Sequence[Tensor]) -> Work:
    """Liger rotates queries and keys in one call, so each gets half of the heads, in its layout."""

    def halves(whole: Tensor) -> list[Tensor]:
        return [half.contiguous().transpose(1, 2) for half in whole.transpose(1, 2).chunk(2, dim=2)]

    x, cos, sin = case.arguments
    leaves, upstreams = [half.requires_grad_() for half in halves(x.detach())], halves(upstream)

    def work() -> list[Sequence[Tensor]]:
        results = liger.liger_rope(*leaves, cos[None], sin[None])
        return [results, torch.autograd.grad(results, leaves, upstreams)]

    check([torch.cat(list(pair), dim=1) for pair in work()], expected)
    return work


def liger_contestant(
    liger: ModuleType, name: str, case: Case, upstream: Tensor, expected: Sequence[Tensor]
) -> Work:
    """Liger overwrites its arguments, so it gets copies, and only its first results are right."""
    if name == "rope":
        return liger_rope(liger, case, upstream, expected)
    function = getattr(liger, f"liger_{name}")
    if name == "rms_norm":
        function = partial(function, eps=1e-6)
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in case.arguments]
    work = partial(step, function, copies, upstream.clone())
    check(work(), expected)
    return work


def op_contestants(name: str, case: Case, liger: ModuleType | None) -> dict[str, Work]:
    shape, dtype = results_of(case.reference, case.arguments)[0].shape, case.arguments[0].dtype
    # A loss's gradient is 1, as in training. Any other costs Liger one more pass.
    upstream = torch.randn(shape, dtype=dtype) if shape else torch.ones((), dtype=dtype)
    ours = partial(ops.geglu, approximate="tanh") if name == "geglu" else getattr(ops, name)
    compiled = torch.compile(case.reference, dynamic=False, fullgraph=True)
    wide = [x.float() if x.is_floating_point() else x for x in case.arguments]
    expected = step(case.reference, wide, upstream)
    check(step(ours, case.arguments, upstream), expected)
    check(step(compiled, case.arguments, upstream), expected)
    contestants: dict[str, Work] = {
        "opbridge": lambda: step(ours, case.arguments, upstream),
        "eager": lambda: step(case.reference, case.arguments, upstream),
        "inductor": lambda: step(compiled, case.arguments, upstream),
    }
    if liger and name in LIGER_OPS:
        try:
            contestants["liger"] = liger_contestant(liger, name, case, upstream, expected)
        except Exception:
            traceback.print_exc()
    return contestants


def adamw_contestants(shape: Shape, dtype: torch.dtype) -> dict[str, Work]:
    """Eager is PyTorch's fused optimizer, its fastest."""
    param, grad = torch.randn(2, *shape, dtype=dtype)
    exp_avg, exp_avg_sq = torch.zeros_like(param), torch.zeros_like(param)
    twins = [param.clone(), param.clone()]
    for twin in twins:
        twin.grad = grad
    fused = torch.optim.AdamW(twins[:1], lr=0.1, fused=True)
    plain = torch.optim.AdamW(twins[1:], lr=0.1)
    contestants: dict[str, Work] = {
        "opbridge": lambda: ops.adamw_step_(param, grad, exp_avg, exp_avg_sq, 1, 0.1),
        "eager": fused.step,
        "inductor": torch.compile(plain.step),
    }
    for work in contestants.values():
        work()
    check([param, param], twins)
    return contestants


def liger_cells(name: str, times: dict[str, float]) -> list[object]:
    if "liger" in times:
        return [times["liger"] * 1e3, times["liger"] / times["opbridge"]]
    return ["failed" if name in LIGER_OPS else "-", "-"]


def measure(
    name: str, shape: Shape, dtype: torch.dtype, device: str, liger: ModuleType | None
) -> list[object]:
    torch.compiler.reset()
    with torch.device(device):
        if name == "adamw_step_":
            contestants, passes = adamw_contestants(shape, dtype), 7
        else:
            case = make_case(name, shape, dtype)
            contestants, passes = op_contestants(name, case, liger), case.passes
        source, target = torch.ones(2, torch.Size(shape).numel() * passes // 128 * 64, dtype=dtype)
    contestants["copy"] = lambda: target.copy_(source)
    times = compare(contestants, rounds=9, synchronize=synchronizer(device))
    ours = times["opbridge"]
    return [
        name,
        " x ".join(map(str, shape)),
        *(times[who] * 1e3 for who in ("opbridge", "eager", "inductor", "copy")),
        times["eager"] / ours,
        times["inductor"] / ours,
        f"{times['copy'] / ours:.0%}",
        *(liger_cells(name, times) if liger else []),
    ]


def rows(
    names: Sequence[str], dtype: torch.dtype, device: str, liger: ModuleType | None
) -> Iterator[list[object]]:
    for name in names:
        for shape in SHAPES[device][name]:
            yield measure(name, shape, dtype, device, liger)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:1])
    names = list(SHAPES["cpu"])
    parser.add_argument("--ops", nargs="+", choices=names, default=names)
    options = parser.parse_args()

    pin_allocator()
    torch.manual_seed(0)
    print_machine()
    times = ["opbridge (ms)", "Eager (ms)", "Inductor (ms)", "Copy (ms)"]
    ratios = ["Eager / opbridge", "Inductor / opbridge", "Of copy speed"]
    liger = find_liger(options.device)
    peer = ["Liger (ms)", "Liger / opbridge"] if liger else []
    for dtype in options.dtypes:
        print_table(
            f"Bundled ops, {options.device}, {dtype}",
            ["Op", "Shape", *times, *ratios, *peer],
            rows(options.ops, getattr(torch, dtype), options.device, liger),
        )


if __name__ == "__main__":
    main()
