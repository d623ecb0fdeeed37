"""Graphs that index, against eager PyTorch and Inductor, and both passes of the norms."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import opbridge
from harness import compare, print_table, run_parts

Function = Callable[..., Tensor]


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def rotary_from_positions(x: Tensor, positions: Tensor, speeds: Tensor) -> Tensor:
    angles = positions[:, None] * speeds
    angles = torch.cat([angles, angles], -1)
    return rotary(x, angles.cos(), angles.sin())


def embedding_with_norm(ids: Tensor, words: Tensor, places: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(F.embedding(ids, words) + places[: ids.shape[1]], scale.shape, scale, scale)


def gathered_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(1, targets[:, None]).mean()


def padded_stencil(u: Tensor) -> Tensor:
    p = F.pad(u, (1, 1, 1, 1))
    return u + 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)


def periodic_stencil(u: Tensor) -> Tensor:
    return u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)


def cases() -> Iterator[tuple[str, Function, Sequence[Tensor]]]:
    randn = torch.randn
    heads = randn(4, 512, 16, 64).transpose(1, 2)
    yield "Rotary, 4 x 16 x 512 x 64", rotary, (heads, randn(512, 64), randn(512, 64))
    yield (
        "The same, with its angles",
        rotary_from_positions,
        (heads, torch.arange(512), torch.rand(32)),
    )
    tables = randn(30522, 768), randn(512, 768), randn(768)
    yield (
        "Embedding and LayerNorm, 8 x 256 x 768",
        embedding_with_norm,
        (torch.randint(30522, [8, 256]), *tables),
    )
    yield (
        "Gathered loss, 1024 x 8000",
        gathered_loss,
        (randn(1024, 8000), torch.randint(8000, [1024])),
    )
    yield "Padded stencil, 1000 x 1000", padded_stencil, (randn(1000, 1000),)
    yield "Periodic stencil, 1000 x 1000", periodic_stencil, (randn(1000, 1000),)


@torch.no_grad()
def indexing() -> None:
    rows = []
    for name, function, inputs in cases():
        nets: dict[str, Any] = {
            "opbridge": opbridge.compile(function, inputs),
            "eager": function,
            "Inductor": torch.compile(function, dynamic=False),
        }
        for net in nets.values():
            torch.testing.assert_close(net(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
        times = compare({key: partial(net, *inputs) for key, net in nets.items()})
        speed_up = min(times["eager"], times["Inductor"]) / times["opbridge"]
        rows.append([name, *(seconds * 1e6 for seconds in times.values()), speed_up])
    print_table("Indexing (us)", ["Graph", "opbridge", "Eager", "Inductor", "Speed-up"], rows)


def rms_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def both_passes(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> Any:
    return torch.autograd.grad(function(*inputs), inputs, grad, allow_unused=True)


def norms() -> None:
    rows = []
    for shape in [(2048, 1024), (4096, 4096)]:
        inputs = [torch.randn(each, requires_grad=True) for each in (shape, shape[1:], shape[1:])]
        grad = torch.randn(shape)
        for function in rms_norm, layer_norm:
            nets: dict[str, Any] = {
                "opbridge": torch.compile(function, backend="opbridge", dynamic=False),
                "eager": function,
                "Inductor": torch.compile(function, dynamic=False),
            }
            work = {key: partial(both_passes, net, inputs, grad) for key, net in nets.items()}
            for each in work.values():
                torch.testing.assert_close(each(), work["eager"](), rtol=1e-3, atol=1e-3)
            bundled = partial(
                both_passes, lambda x, w, _: opbridge.ops.rms_norm(x, w, 1e-6), inputs, grad
            )
            times = compare(work | {"bundled": bundled})
            label = f"{function.__name__}, {shape[0]} x {shape[1]}"
            rows.append(
                [
                    label,
                    *(each * 1e3 for each in times.values()),
                    times["opbridge"] / times["bundled"],
                ]
            )
    header = ["Norm", "The backend", "Eager", "Inductor", "Bundled rms_norm", "Time against that"]
    print_table("Norms, forward and backward (ms)", header, rows)


if __name__ == "__main__":
    run_parts(__doc__, indexing, norms)
