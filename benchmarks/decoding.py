"""One token of a language model over a static cache, in each precision, and its loss on real text.

llama.cpp takes part if the model is a LLaMA and its programs are on the PATH.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

import opbridge
from harness import Work, compare, pin_allocator, print_machine, print_table
from llama_cpp_peer import LlamaCpp
from model_zoo import real_tokens

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from generate_text import MODEL, decoding_step, load_model, step_inputs

CACHE, TOKENS = 1024, 512
BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


def loss_of(step: Callable[..., Tensor], tokens: Tensor) -> float:
    """Token by token, over the second half of the text, which is what llama.cpp scores."""
    logits = [step(**step_inputs(int(token), at))[0, -1] for at, token in enumerate(tokens[:-1])]
    return float(F.cross_entropy(torch.stack(logits[TOKENS // 2 :]), tokens[TOKENS // 2 + 1 :]))


def contestants(model: Any, example: dict[str, Tensor]) -> dict[tuple[str, str], Any]:
    fresh = partial(decoding_step, model, CACHE)
    steps = {
        ("eager", "float32"): fresh(),
        ("Inductor", "float32"): torch.compile(fresh()),
        ("opbridge, live", "float32"): opbridge.compile(fresh(), example),
    }
    return steps | {
        ("opbridge", precision): opbridge.compile(fresh(), example, None, True, precision=precision)
        for precision in BYTES
    }


def readers(count: int) -> dict[tuple[str, str], Work]:
    """PyTorch's two fastest ways to read as many bytes as ``count`` weights take."""
    work: dict[tuple[str, str], Work] = {}
    for precision, size in BYTES.items():
        floats = torch.ones(count * size // 4 // 512, 512)
        work["sum", precision] = floats.sum
        work["mv", precision] = partial(floats.mv, torch.ones(512))
    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    name = parser.parse_args().model
    pin_allocator()
    print_machine()
    model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
    tokens = real_tokens(tokenizer, TOKENS)
    steps = contestants(model, step_inputs(tokenizer.encode("Gravity")[0], 0))
    losses = {key: loss_of(step, tokens) for key, step in steps.items()}
    inputs = step_inputs(int(tokens[-1]), TOKENS - 1)
    work = {key: partial(step, **inputs) for key, step in steps.items()}
    count = sum(weight.numel() for weight in model.parameters())
    times = compare(work | readers(count), round_seconds=0.2)
    reading = {each: min(times.pop((way, each)) for way in ("sum", "mv")) for each in BYTES}

    if model.config.model_type == "llama" and shutil.which("llama-bench"):
        with tempfile.TemporaryDirectory() as folder:
            for precision in BYTES:
                peer = LlamaCpp(model, tokenizer, precision, Path(folder))
                losses["llama.cpp", precision] = peer.loss(
                    real_tokens(tokenizer, 3 * TOKENS), TOKENS
                )
                times["llama.cpp", precision] = peer.seconds_per_token(TOKENS)
    exact = losses["eager", "float32"]
    if wrong := {key: loss for key, loss in losses.items() if not abs(loss - exact) < 0.1}:
        raise RuntimeError(f"The loss is {exact} in eager, but {wrong}.")
    print_table(
        f"{name}, token {TOKENS} of {CACHE}. The loss in eager is {exact:.4f}",
        ["Runtime", "Precision", "Tokens/s", "Share of the speed of reading", "Added loss"],
        (
            [*key, 1 / each, reading[key[1]] / each, f"{losses[key] - exact:+.4f}"]
            for key, each in times.items()
        ),
    )
    print("\nReadings a second: " + ", ".join(f"{key} {1 / x:.0f}" for key, x in reading.items()))


if __name__ == "__main__":
    with torch.no_grad():
        main()
