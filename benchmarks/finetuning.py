"""A whole training step of SmolLM2-135M, plain and patched, and its optimizer alone.

Memory is a step's peak above the weights, their gradients and the optimizer's state. On CUDA the
model runs under bfloat16 autocast, and Liger takes part if it is installed.
"""

import argparse
import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import opbridge
from bundled_ops import find_liger
from harness import compare, peak_bytes, pin_allocator, print_machine, print_table, synchronizer

Step = Callable[[], Tensor]

#: Sequences, and tokens in each.
BATCHES = {"cpu": (2, 512), "cuda": (16, 1024)}
FUSED = partial(torch.optim.AdamW, fused=True)


def load(is_random: bool) -> Any:
    if not is_random:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    counts = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    settings: dict[str, Any] = sizes | counts | {"tie_word_embeddings": True}
    return AutoModelForCausalLM.from_config(LlamaConfig(**settings))


def trainer(model: Any, tokens: Tensor, optimizer_class: Any, backend: str | None = None) -> Step:
    optimizer = optimizer_class(model.parameters(), lr=1e-5)
    forward = model if backend is None else torch.compile(model, backend=backend, dynamic=False)

    def step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            loss: Tensor = forward(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def patched(model: Any) -> Any:
    model = copy.deepcopy(model)
    if (report := opbridge.patch(model)).left_alone:
        raise AssertionError(report)
    return model


def liger_trainer(model: Any, tokens: Tensor) -> Step:
    """Liger replaces a function that all models share, so it is put back between Liger's steps."""
    shared = vars(importlib.import_module(type(model).__module__))
    before = dict(shared)
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    after = dict(shared)
    shared.update(before)
    inner = trainer(model, tokens, FUSED)

    def step() -> Tensor:
        shared.update(after)
        loss = inner()
        shared.update(before)
        return loss

    return step


def whole_steps(model: Any, device: str, compiles: bool) -> None:
    tokens = torch.randint(model.config.vocab_size, BATCHES[device], device=device)
    fresh, ours = partial(copy.deepcopy, model), opbridge.optim.AdamW
    steps = {
        "Eager": trainer(fresh(), tokens, torch.optim.AdamW),
        "Eager, fused AdamW": trainer(fresh(), tokens, FUSED),
        "Patched": trainer(patched(model), tokens, ours),
    }
    if compiles:
        steps["Inductor, fused AdamW"] = trainer(fresh(), tokens, FUSED, "inductor")
        steps["Patched, opbridge's backend"] = trainer(patched(model), tokens, ours, "opbridge")
    if find_liger(device):
        steps["Liger, fused AdamW"] = liger_trainer(fresh(), tokens)
    curves = {name: torch.stack([step(), step()]) for name, step in steps.items()}
    for curve in curves.values():
        torch.testing.assert_close(
            curve, curves["Eager"], atol=0, rtol=1e-2 if tokens.is_cuda else 1e-4
        )
    gradients = sum(parameter.nbytes for parameter in model.parameters())
    peaks = {name: (peak_bytes(step, device) - gradients) / 2**20 for name, step in steps.items()}
    times = compare(steps, rounds=5 if device == "cpu" else 9, synchronize=synchronizer(device))
    print_table(
        f"A step of SmolLM2-135M on {tokens.numel()} tokens, {device}",
        ["Model", "Time (ms)", "Speed-up", "Memory (MiB)"],
        ([name, times[name] * 1e3, times["Eager"] / times[name], peaks[name]] for name in steps),
    )


def optimizers(model: Any, device: str) -> None:
    classes = {"opbridge": opbridge.optim.AdamW, "Fused": FUSED, "Default": torch.optim.AdamW}
    gradients = [torch.randn_like(parameter) for parameter in model.parameters()]
    steps, results = {}, {}
    for name, optimizer_class in classes.items():
        results[name] = [parameter.detach().clone() for parameter in model.parameters()]
        for parameter, gradient in zip(results[name], gradients, strict=True):
            parameter.grad = gradient
        steps[name] = optimizer_class(results[name]).step  # type: ignore[operator]
        steps[name]()
    torch.testing.assert_close(results["opbridge"], results["Default"])
    times = compare(steps, rounds=9, synchronize=synchronizer(device))
    print_table(
        f"AdamW on that model, {device}",
        ["Optimizer", "Time (ms)", "Over opbridge's"],
        ([name, times[name] * 1e3, times[name] / times["opbridge"]] for name in steps),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(BATCHES), default="cpu")
    parser.add_argument("--random", action="store_true", help="random weights, with no download")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    pin_allocator()
    torch.manual_seed(0)
    print_machine()
    model = load(options.random).to(options.device).train()
    optimizers(model, options.device)
    whole_steps(model, options.device, not options.no_compile)


if __name__ == "__main__":
    main()
