"""Fine-tunes a pretrained Hugging Face model with its layers swapped for opbridge's ops.

It needs `pip install transformers`, and downloads the model (270 MB) on the first run.
"""

import argparse
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

from llama import OPBRIDGE, PYTORCH, Ops, reference_manual
from opbridge import ops


class RMSNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.eps = original.weight, original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return OPBRIDGE.rms_norm(x, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = original.gate_proj, original.up_proj
        self.down_proj = original.down_proj

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The angles are [B, T, D], where B is 1 unless each sequence has its own position ids."""
    return ops.rope(query, cos, sin), ops.rope(key, cos, sin)


def swap_layers(model: Any) -> None:
    """Parameters keep their names, so checkpoints stay interchangeable."""
    replacements = {modeling_llama.LlamaRMSNorm: RMSNorm, modeling_llama.LlamaMLP: MLP}
    for name, module in list(model.named_modules()):
        if type(module) in replacements:
            model.set_submodule(name, replacements[type(module)](module))
    vars(modeling_llama)["apply_rotary_pos_emb"] = rotate


def finetune(name: str, model: Any, chosen: Ops, batches: Tensor) -> None:
    optimizer = chosen.optimizer(model.parameters(), 5e-5)
    losses = []
    start = time.perf_counter()
    for tokens in batches:
        logits = model(tokens[:, :-1], use_cache=False).logits
        loss = chosen.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(f"{loss.item():.4f}")
    seconds = (time.perf_counter() - start) / len(batches)
    print(f"{name:10}{seconds:6.2f} s a step, losses:", *losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any LLaMA")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    shape = (arguments.steps, 2, 65)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    count = torch.Size(shape).numel()
    tokens = tokenizer(reference_manual(), truncation=True, max_length=count)["input_ids"]
    for name, chosen in [("PyTorch", PYTORCH), ("opbridge", OPBRIDGE)]:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        if chosen is OPBRIDGE:
            swap_layers(model)
        finetune(name, model, chosen, torch.tensor(tokens).view(shape))


if __name__ == "__main__":
    main()
