"""A LLaMA training step in bfloat16: its time, its peak memory, and where the device's time goes.

docs/gpu-check.md describes the method.
"""

import argparse
import gc
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity

from bundled_ops import find_liger, rms_norm, rope, swiglu
from harness import Work, compare, pin_allocator, print_machine, print_table
from opbridge import ops
from opbridge.optim import AdamW

DTYPE = torch.bfloat16
LEARNING_RATE = 3e-4
PROFILED_STEPS = 3


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    width: int
    hidden: int
    heads: int
    depth: int
    batch: int
    length: int


SIZES = {
    "cpu": Sizes(vocabulary=256, width=64, hidden=176, heads=2, depth=1, batch=2, length=32),
    "cuda": Sizes(
        vocabulary=32000, width=2048, hidden=5632, heads=16, depth=8, batch=4, length=2048
    ),
}


def fused_adamw(parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
    return torch.optim.AdamW(parameters, lr, fused=True)


@dataclass(frozen=True)
class Recipe:
    """What differs between the contenders. The defaults are eager PyTorch."""

    rms_norm: Callable[[Tensor, Tensor], Tensor] = rms_norm
    swiglu: Callable[[Tensor, Tensor], Tensor] = swiglu
    #: Rotates queries and keys, given cosines and sines.
    rope: Callable[..., tuple[Tensor, Tensor]] = lambda q, k, *by: (rope(q, *by), rope(k, *by))
    #: Takes the last activations, the head's weight and the targets.
    loss: Callable[..., Tensor] = lambda x, head, y: F.cross_entropy(F.linear(x, head), y)
    optimizer: Callable[[Iterable[nn.Parameter], float], Optimizer] = fused_adamw
    backend: str | None = None


def recipes(liger: ModuleType | None) -> Iterator[tuple[str, Recipe]]:
    bundled = Recipe(
        rms_norm=ops.rms_norm,
        swiglu=ops.swiglu,
        rope=lambda q, k, *by: (ops.rope(q, *by), ops.rope(k, *by)),
        loss=ops.linear_cross_entropy,
        optimizer=AdamW,
    )
    yield "eager", Recipe()
    yield "Inductor", Recipe(backend="inductor")
    yield "opbridge's ops", bundled
    yield "opbridge's backend", Recipe(backend="opbridge")
    if liger:
        theirs = Recipe(
            rms_norm=partial(liger.liger_rms_norm, eps=1e-6),
            swiglu=liger.liger_swiglu,
            rope=liger.liger_rope,
            loss=lambda x, head, y: liger.liger_cross_entropy(F.linear(x, head), y),
        )
        yield "Liger", theirs
        yield "Liger, fused head", replace(theirs, loss=liger.liger_fused_linear_cross_entropy)


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(rows, columns))


def gains(width: int) -> nn.Parameter:
    """Not all ones, or a norm that ignored them would pass the check."""
    return nn.Parameter(0.5 + torch.rand(width))


class Layer(nn.Module):
    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__()
        self.recipe, self.heads = recipe, sizes.heads
        width, hidden = sizes.width, sizes.hidden
        self.attention_norm, self.mlp_norm = gains(width), gains(width)
        self.query, self.key, self.value, self.out = (matrix(width, width) for _ in range(4))
        self.gate, self.up = matrix(hidden, width), matrix(hidden, width)
        self.down = matrix(width, hidden)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (
            F.linear(x, weight).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for weight in (self.query, self.key, self.value)
        )
        q, k = self.recipe.rope(q, k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.out)

    def feed_forward(self, x: Tensor) -> Tensor:
        return F.linear(self.recipe.swiglu(F.linear(x, self.gate), F.linear(x, self.up)), self.down)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attend(self.recipe.rms_norm(x, self.attention_norm), cos, sin)
        return x + self.feed_forward(self.recipe.rms_norm(x, self.mlp_norm))


class Model(nn.Module):
    """Takes tokens and their targets, and returns the loss."""

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__()
        self.recipe = recipe
        self.embedding, self.head = (matrix(sizes.vocabulary, sizes.width) for _ in range(2))
        self.layers = nn.ModuleList(Layer(recipe, sizes) for _ in range(sizes.depth))
        self.norm = gains(sizes.width)
        frequencies = 10_000 ** -torch.arange(0, 1, 2 * sizes.heads / sizes.width)
        angles = (torch.arange(sizes.length)[:, None] * frequencies).repeat(1, 1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = F.embedding(tokens, self.embedding)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        x = self.recipe.rms_norm(x, self.norm)
        return self.recipe.loss(x.flatten(0, 1), self.head, targets.flatten())


class Trainer:
    """Every trainer starts from the same weights, and draws the same batches."""

    def __init__(self, recipe: Recipe, sizes: Sizes, device: str) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.model = Model(recipe, sizes).to(DTYPE)
        self.forward: Callable[..., Tensor] = self.model
        if recipe.backend:
            self.forward = torch.compile(self.model, backend=recipe.backend)
        self.optimizer = recipe.optimizer(self.model.parameters(), LEARNING_RATE)
        self.draw = partial(
            torch.randint,
            sizes.vocabulary,
            (sizes.batch, sizes.length),
            generator=torch.Generator(device).manual_seed(0),
            device=device,
        )

    def backward(self) -> Tensor:
        loss = self.forward(self.draw(), self.draw())
        loss.backward()
        return loss.detach()

    def step(self) -> None:
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loss_and_gradients(self) -> dict[str, Tensor]:
        results = {"loss": self.backward()}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is None:
                raise AssertionError(f"{name} has no gradient")
            results[name] = parameter.grad
        self.optimizer.zero_grad()
        return results


class Judge:
    """Measures errors from eager in float32, and allows a multiple of eager's own in bfloat16."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        wide = Trainer(Recipe(), sizes, device)
        wide.model.float()
        self.exact = wide.loss_and_gradients()
        eager = self.errors(Trainer(Recipe(), sizes, device))
        self.bounds = {name: 2 * error + torch.finfo(DTYPE).eps for name, error in eager.items()}

    def errors(self, trainer: Trainer) -> dict[str, float]:
        return {
            name: float((result - self.exact[name]).norm() / self.exact[name].norm())
            for name, result in trainer.loss_and_gradients().items()
        }

    def check(self, trainer: Trainer) -> dict[str, float]:
        errors = self.errors(trainer)
        for name, error in errors.items():
            if not error <= self.bounds[name]:
                raise AssertionError(f"{name} is off by {error:.2g}, over {self.bounds[name]:.2g}")
        return errors


@dataclass(frozen=True)
class Contender:
    step: Work
    loss_error: float
    gradient_error: float
    #: In bytes, with the weights and the optimizer's state. None on the CPU.
    peak: int | None


def prepare(recipe: Recipe, sizes: Sizes, device: str, judge: Judge) -> Contender:
    gc.collect()
    held_by_others = torch.cuda.memory_allocated() if device == "cuda" else 0
    trainer = Trainer(recipe, sizes, device)
    errors = judge.check(trainer)
    trainer.step()
    peak = peak_bytes(trainer.step) - held_by_others if device == "cuda" else None
    return Contender(trainer.step, errors.pop("loss"), max(errors.values()), peak)


def peak_bytes(step: Work) -> int:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def prepare_all(chosen: Mapping[str, Recipe], sizes: Sizes, device: str) -> dict[str, Contender]:
    """One that fails is reported and left out, so that the others still give their figures."""
    judge, contenders = Judge(sizes, device), {}
    for name, recipe in chosen.items():
        print(f"Checking {name}", flush=True)
        try:
            contenders[name] = prepare(recipe, sizes, device, judge)
        except Exception:
            traceback.print_exc()
    return contenders


# The first match counts. A generated kernel may be named after a matmul or attention beside it.
GROUPS = {
    "Optimizer": r"adam|multi_tensor_apply",
    "Generated or Triton": r"^(triton_|fused[_:]|_triton_rope|_(block_)?rms_norm_|_swiglu_|liger_"
    r"|element_mul_kernel)",
    "opbridge's kernels": r"opbridge(::library|_ops)::",
    "Attention": r"flash|fmha|sdpa|attention|cudnn",
    "Matmul": r"gemm|nvjet|cublas|cutlass|xmma|^aten::(add|b)?mm$",
    "Other": r"",
}


def group_of(kernel: str) -> str:
    return next(group for group, names in GROUPS.items() if re.search(names, kernel, re.IGNORECASE))


@dataclass(frozen=True)
class Trace:
    """Milliseconds for each step."""

    kernels: dict[str, float]
    #: From the start of the first kernel to the end of the last.
    span: float

    def group(self, wanted: str) -> dict[str, float]:
        return {name: time for name, time in self.kernels.items() if group_of(name) == wanted}

    def idle(self) -> float:
        return max(0.0, self.span - sum(self.kernels.values()))


def trace(step: Work, device: str, synchronize: Work) -> Trace:
    """On the CPU, an op's time without the ops that it calls stands in for a kernel's."""
    kind = device.upper()
    synchronize()
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, kind)]) as profile:
        for _ in range(PROFILED_STEPS):
            step()
        synchronize()
    events = [e for e in profile.events() if e.device_type.name == kind]
    events = [e for e in events if not e.is_user_annotation]
    if not events:
        raise RuntimeError(f"the profiler recorded nothing on {device}")
    scale = 1e-3 / PROFILED_STEPS
    kernels: dict[str, float] = defaultdict(float)
    for event in events:
        own = event.time_range.elapsed_us() if device == "cuda" else event.self_cpu_time_total
        kernels[event.name] += scale * own
    span = max(e.time_range.end for e in events) - min(e.time_range.start for e in events)
    return Trace(kernels, scale * span)


def print_times(contenders: Mapping[str, Contender], sizes: Sizes, synchronize: Work) -> None:
    steps = {name: contender.step for name, contender in contenders.items()}
    times = compare(steps, rounds=9, round_seconds=0.3, synchronize=synchronize)

    def row(name: str, contender: Contender) -> list[object]:
        ratios = [times[p] / times[name] if p in times else "-" for p in ("eager", "Inductor")]
        peak = "-" if contender.peak is None else contender.peak / 1e9
        errors = [f"{contender.loss_error:.2%}", f"{contender.gradient_error:.2%}"]
        return [name, times[name] * 1e3, *ratios, peak, *errors]

    header = ["Contender", "Step (ms)", "Speed-up over eager", "Over Inductor", "Peak memory (GB)"]
    print_table(
        "A LLaMA training step: " + ", ".join(f"{k} {v}" for k, v in vars(sizes).items()),
        [*header, "Error of the loss", "Of the worst gradient"],
        (row(name, contender) for name, contender in contenders.items()),
    )


def largest_others(traces: Mapping[str, Trace]) -> Iterator[list[object]]:
    for name, one in traces.items():
        others = sorted(one.group("Other").items(), key=lambda item: -item[1])
        for kernel, time in others[:3]:
            short = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel)
            yield [name, f"`{short[:100]}`", time]


def print_traces(traces: Mapping[str, Trace]) -> None:
    print_table(
        "Where the device's time goes (ms for each step)",
        ["Contender", *GROUPS, "Idle"],
        (
            [name, *(sum(one.group(group).values()) for group in GROUPS), one.idle()]
            for name, one in traces.items()
        ),
    )
    header = ["Contender", "Kernel", "Time (ms)"]
    print_table("The largest kernels under Other", header, largest_others(traces))


def parse_options() -> tuple[str, Sizes]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    for name in "depth", "batch", "length":
        parser.add_argument(f"--{name}", type=int, default=argparse.SUPPRESS)
    changes = vars(parser.parse_args())
    device = changes.pop("device")
    if any(size < 1 for size in changes.values()):
        parser.error("--depth, --batch and --length must be at least 1")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch can use no GPU. Pass --device cpu")
    return device, replace(SIZES[device], **changes)


def main() -> None:
    device, sizes = parse_options()
    pin_allocator()
    print_machine()
    chosen = dict(recipes(find_liger(device)))
    contenders = prepare_all(chosen, sizes, device)
    synchronize: Work = torch.cuda.synchronize if device == "cuda" else lambda: None
    print_times(contenders, sizes, synchronize)
    print_traces({name: trace(one.step, device, synchronize) for name, one in contenders.items()})
    if failed := [name for name in chosen if name not in contenders]:
        sys.exit(f"These failed, and were left out: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
