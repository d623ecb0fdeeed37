"""Fine-tunes a pretrained model as it is and after opbridge.patch, and plots the two side by side.

It needs `pip install transformers matplotlib`, and downloads the model (270 MB) on the first run.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import opbridge
from llama import reference_manual


@dataclass
class Run:
    losses: list[float]
    tokens_per_second: float
    peak_gigabytes: float


def batches(options: argparse.Namespace) -> Tensor:
    """Passages of Python's reference manual, the same ones on every call."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(tokenizer(reference_manual(), verbose=False)["input_ids"])
    passages = text.unfold(0, options.length, 1)
    random = torch.Generator().manual_seed(0)
    chosen = torch.randint(len(passages), (options.steps, options.batch), generator=random)
    return passages[chosen].to(options.device)


def finetune(options: argparse.Namespace, is_patched: bool) -> Run:
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device).train()
    if is_patched:
        print(opbridge.patch(model), flush=True)  # The one line.
    optimizer = (opbridge if is_patched else torch).optim.AdamW(model.parameters(), lr=5e-5)

    losses, seconds = [], []
    for tokens in batches(options):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if options.device == "cuda" else resident
    return Run(losses, options.batch * options.length / statistics.median(seconds), peak / 1e9)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    loss, speed, memory = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    for (name, run), style in zip(runs.items(), ["-", "--"], strict=True):
        loss.plot(run.losses, style, label=name)
        speed.bar_label(speed.bar(name, run.tokens_per_second), fmt="%.0f")
        memory.bar_label(memory.bar(name, run.peak_gigabytes), fmt="%.2f")
    loss.set(title="Loss", xlabel="Step")
    loss.legend()
    speed.set(title="Tokens a second", ymargin=0.1)
    memory.set(title="Peak memory (GB)", ymargin=0.1)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--plot", type=Path, default=Path("finetune_smollm.png"))
    options = parser.parse_args()

    runs = {}
    for name in "plain", "patched":
        # A process for each, so that each has its own peak of memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            runs[name] = run = pool.submit(finetune, options, name == "patched").result()
        figures = f"{run.tokens_per_second:.0f} tokens/s, {run.peak_gigabytes:.2f} GB"
        print(f"{name}: {figures}, losses:", *(f"{x:.4f}" for x in run.losses), flush=True)
    pairs = zip(runs["plain"].losses, runs["patched"].losses, strict=True)
    print(f"The losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
    plot(runs, options.plot)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
