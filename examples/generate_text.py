"""Saves one decoding step of SmolLM2-135M as a bundle, and generates text from that file alone.

The cache of keys and values is part of the bundle, and each step writes one token into it. This
needs `pip install transformers`, and downloads the model (270 MB) on the first run.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import opbridge

MODEL = "HuggingFaceTB/SmolLM2-135M"


def load_model(name: str = MODEL) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval()


def decoding_step(model: Any, cache_length: int) -> nn.Module:
    """Takes a token and its position, and gives the logits for the next. It has its own cache."""
    model.generation_config.update(use_cache=True, cache_implementation="static")
    step: nn.Module = TorchExportableModuleWithStaticCache(
        model, 1, cache_length, torch.device("cpu")
    )
    return step.eval()


def step_inputs(token: int, position: int) -> dict[str, Tensor]:
    return {"input_ids": torch.tensor([[token]]), "cache_position": torch.tensor([position])}


def generate(step: Callable[..., Tensor], prompt: Sequence[int], count: int) -> list[int]:
    """Takes the likeliest token each time."""
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        logits = step(**step_inputs(tokens[position], position))
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompt", default="Gravity is")
    parser.add_argument("--tokens", type=int, default=40)
    options = parser.parse_args()
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), load_model(options.model)
    prompt = tokenizer.encode(options.prompt)
    length = len(prompt) + options.tokens

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "smollm.opb")
        opbridge.compile(decoding_step(model, length), step_inputs(0, 0)).save(path)
        steps = {"opbridge": opbridge.load_graph(path), "eager": decoding_step(model, length)}

    for name, step in steps.items():
        start = time.perf_counter()
        tokens = generate(step, prompt, options.tokens)
        speed = (length - 1) / (time.perf_counter() - start)
        print(f"{name}, {speed:.0f} tokens/s: {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
