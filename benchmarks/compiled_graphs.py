"""opbridge.compile beside eager, Inductor, TorchScript and ONNX Runtime, in inference."""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

# New releases of PyTorch no longer export these two from torch.jit.
from torch.jit._freeze import optimize_for_inference
from torch.jit._trace import trace

import opbridge
from harness import Work, compare, pin_allocator, print_machine, print_table


class Formula(nn.Module):
    def __init__(self, function: Callable[..., Any], *shapes: Sequence[int]) -> None:
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, *self.weights)


class Cell(nn.Module):
    """A recurrent cell, written out so that every peer sees the same arithmetic."""

    def __init__(self, gates: int, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, gates * width)
        self.from_state = nn.Linear(width, gates * width)


class Lstm(Cell):
    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        write, keep, value, show = (self.from_input(x) + self.from_state(h)).chunk(4, 1)
        c = keep.sigmoid() * c + write.sigmoid() * value.tanh()
        return show.sigmoid() * c.tanh(), c


class Gru(Cell):
    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        new, old = self.from_input(x).chunk(3, 1), self.from_state(h).chunk(3, 1)
        value: Tensor = (new[2] + (new[0] + old[0]).sigmoid() * old[2]).tanh()
        return value.add((new[1] + old[1]).sigmoid() * (h - value))


def mlp(widths: Sequence[int], *after: Callable[[int], nn.Module]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), *(make(outputs) for make in after)]
    return nn.Sequential(*layers)


def gated_softmax(x: Tensor) -> Tensor:
    return (x.sigmoid() * x.tanh() * (x * x + 1).rsqrt()).softmax(-1)


def residual_layer_norm(x: Tensor, residual: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(F.gelu(x + bias) + residual, [1024], scale, bias)


def gated_rms_norm(gate: Tensor, up: Tensor, scale: Tensor) -> Tensor:
    y = F.silu(gate) * up
    return y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * scale


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores * 0.125).masked_fill(mask > 1, -torch.inf).softmax(-1)


def cosine_distance(a: Tensor, b: Tensor) -> Tensor:
    return 1 - (a * b).sum(-1) * ((a * a).sum(-1) * (b * b).sum(-1)).rsqrt()


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    shapes: Sequence[Sequence[int]]


def small_cases() -> list[Case]:
    return [
        Case("8 x (Linear 64, tanh)", mlp([64] * 9, lambda _: nn.Tanh()), [[1, 64]]),
        Case("Policy 17-128-128-6, ReLU", mlp([17, 128, 128, 6], lambda _: nn.ReLU()), [[1, 17]]),
        Case(
            "4 x (Linear 96, LayerNorm, GELU)",
            mlp([96] * 5, nn.LayerNorm, lambda _: nn.GELU()),
            [[1, 96]],
        ),
        Case("LSTM cell 32-64", Lstm(4, 32, 64), [[1, 32], [1, 64], [1, 64]]),
        Case("GRU cell 40-100", Gru(3, 40, 100), [[1, 40], [1, 100]]),
    ]


def large_cases() -> list[Case]:
    wide, odd = [2048, 1024], [1500, 1401]
    return [
        Case("Sigmoid, tanh, rsqrt, softmax", Formula(gated_softmax), [wide]),
        Case(
            "Bias, GELU, residual, LayerNorm",
            Formula(residual_layer_norm, [1024], [1024]),
            [wide, wide],
        ),
        Case("SwiGLU, RMSNorm, odd width", Formula(gated_rms_norm, odd[1:]), [odd, odd]),
        Case("Scale, mask, softmax", Formula(masked_softmax), [[4, 8, 256, 256], [4, 1, 1, 256]]),
        Case("Cosine distance", Formula(cosine_distance), [wide, wide]),
    ]


def onnx_runtime(model: nn.Module, inputs: tuple[Tensor, ...]) -> Work:
    import onnxruntime  # cuda_graphs.py shares the models, and does without it.

    program: Any = torch.onnx.export(model, inputs, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads still spin during a run, but not into the next contestant's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def contestants(case: Case) -> dict[str, Work]:
    model, inputs = case.model.eval(), tuple(torch.randn(shape) for shape in case.shapes)
    torch.compiler.reset()
    script = optimize_for_inference(trace(model, inputs))
    works: dict[str, Work] = {
        "opbridge": partial(opbridge.compile(model, inputs), *inputs),
        "eager": partial(model, *inputs),
        "Inductor": partial(torch.compile(model, dynamic=False), *inputs),
        "TorchScript": partial(script, *inputs),
        "ONNX Runtime": onnx_runtime(model, inputs),
    }
    for work in [*works.values()] * 3:
        got, wanted = (y if isinstance(y, list | tuple) else [y] for y in (work(), model(*inputs)))
        torch.testing.assert_close(
            [torch.as_tensor(y) for y in got], list(wanted), rtol=1e-4, atol=1e-4
        )
    return works


def row(case: Case) -> list[object]:
    times = compare(contestants(case), rest=partial(time.sleep, 0.01), rounds=11)
    ours, *peers = times.values()
    return [case.name, *(seconds * 1e6 for seconds in times.values()), min(peers) / ours]


def main() -> None:
    """Arguments, if any, choose the graphs whose names contain one of them."""
    warnings.simplefilter("ignore")
    pin_allocator()
    print_machine()
    torch.manual_seed(0)
    torch._inductor.config.freezing = True
    header = ["Graph", "opbridge", "eager", "Inductor", "TorchScript", "ONNX Runtime", "Speed-up"]
    for title, cases in [("Batch 1", small_cases()), ("About 2M elements", large_cases())]:
        chosen = [case for case in cases if any(word in case.name for word in sys.argv[1:] or [""])]
        with torch.no_grad():
            print_table(f"{title}: a whole call from Python (us)", header, map(row, chosen))


if __name__ == "__main__":
    main()
