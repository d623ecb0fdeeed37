"""linear_cross_entropy and linear_log_probs, forward and backward: time and memory.

"Adds" is the peak above the inputs and their gradients. On CUDA, an installed Liger takes part.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bundled_ops import find_liger
from harness import (
    Work,
    compare,
    peak_bytes,
    pin_allocator,
    print_machine,
    print_table,
    synchronizer,
)
from opbridge import ops

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

#: Rows, width and classes.
SHAPES = {
    "cpu": [(2048, 256, 49152), (2048, 1024, 32000)],
    "cuda": [(8192, 4096, 151936), (16384, 576, 49152)],
}


def cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def log_probs(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    every = F.linear(hidden, weight).float().log_softmax(-1)
    return every.gather(1, target[:, None])[:, 0], -(every.exp() * every).sum(-1)


def policy_loss(of: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
    """Each token has its own advantage, and entropy earns a bonus."""
    log_prob, entropy = of(*inputs)
    advantage = torch.linspace(-1, 2, len(log_prob), device=log_prob.device)
    return -(advantage * log_prob + 0.1 * entropy).mean()


def cross_entropies(device: str) -> dict[str, Loss]:
    losses: dict[str, Loss] = {
        "opbridge": ops.linear_cross_entropy,
        "Eager": cross_entropy,
        "Inductor": torch.compile(cross_entropy, dynamic=False),
    }
    if hasattr(F, "linear_cross_entropy"):
        chunked = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy"] = F.linear_cross_entropy
        losses["The same, chunked"] = partial(F.linear_cross_entropy, options=chunked)
    if liger := find_liger(device):
        losses["Liger"] = liger.liger_fused_linear_cross_entropy
    return losses


def policy_losses(device: str) -> dict[str, Loss]:
    return {
        "opbridge": partial(policy_loss, ops.linear_log_probs),
        "Eager": partial(policy_loss, log_probs),
        "Inductor": torch.compile(partial(policy_loss, log_probs), dynamic=False),
    }


def step(loss: Loss, hidden: Tensor, weight: Tensor, target: Tensor) -> Sequence[Tensor]:
    value = loss(hidden, weight, target)
    return value.detach(), *torch.autograd.grad(value, (hidden, weight))


def bare_matmuls(hidden: Tensor, weight: Tensor) -> Sequence[Tensor]:
    logits = hidden @ weight.T
    return logits @ weight, logits.T @ hidden


def error_of(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(float((ours - exact).norm() / exact.norm()) for ours, exact in pairs)


def measure(losses: dict[str, Loss], shape: Sequence[int], device: str) -> Iterator[list[object]]:
    rows, width, classes = shape
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    hidden = torch.randn(rows, width, device=device, dtype=dtype).requires_grad_()
    weight = (torch.randn(classes, width, device=device, dtype=dtype) / width**0.5).requires_grad_()
    target = torch.randint(classes, [rows], device=device)
    steps: dict[str, Work] = {}
    errors = {}
    expected = step(losses["Eager"], hidden.float(), weight.float(), target)
    for name, loss in losses.items():
        steps[name] = partial(step, loss, hidden, weight, target)
        errors[name] = error_of(step(loss, hidden, weight, target), expected)
        if not errors[name] < max(4 * torch.finfo(dtype).eps, 1e-4):
            raise AssertionError(f"{name} is off by {errors[name]:.2g}")
    del expected
    steps["Three bare matmuls"] = partial(bare_matmuls, hidden.detach(), weight.detach())
    peaks = {name: peak_bytes(work, device) for name, work in steps.items()}
    times = compare(steps, rounds=5, synchronize=synchronizer(device))
    inputs, logits = hidden.nbytes + weight.nbytes, rows * classes * dtype.itemsize
    for name in steps:
        added = peaks[name] - inputs
        yield [
            *(
                " x ".join(map(str, shape)),
                name,
                times[name] * 1e3,
                times[name] / times["opbridge"],
            ),
            *(added / 2**20, f"{added / logits:.0%}", (peaks[name] + inputs) / 2**30),
            f"{errors[name]:.1e}" if name in errors else "-",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    device = parser.parse_args().device
    pin_allocator()
    torch.manual_seed(0)
    print_machine()
    header = ["Head", "Contender", "Time (ms)", "Over opbridge's", "Adds (MiB)", "Of the logits"]
    for title, make, shapes in [
        ("linear_cross_entropy", cross_entropies, SHAPES[device]),
        ("linear_log_probs", policy_losses, SHAPES[device][:1]),
    ]:
        rows = (row for shape in shapes for row in measure(make(device), shape, device))
        print_table(f"{title}, {device}", [*header, "In all (GiB)", "Error"], rows)


if __name__ == "__main__":
    main()
