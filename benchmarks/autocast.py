"""A training step of six layers of SmolLM2-135M under bfloat16 autocast, on 512 tokens."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import compare, pin_allocator, print_machine, print_table
from model_zoo import real_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M"


class Trainer:
    def __init__(self, model: Any, wrap: Callable[[Any], Any], tokens: Tensor) -> None:
        self.model, self._tokens = copy.deepcopy(model).train(), tokens
        self._forward = wrap(self.model)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def passes(self, autocast: bool = True) -> None:
        self._optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = self._forward(self._tokens, labels=self._tokens, use_cache=False).loss
        loss.backward()

    def gradient(self, autocast: bool = True) -> Tensor:
        self.passes(autocast)
        return torch.cat([weight.grad.flatten() for weight in self.model.parameters()])

    def step(self) -> None:
        self.passes()
        self._optimizer.step()


def main() -> None:
    pin_allocator()
    print_machine()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=6)
    tokens = real_tokens(AutoTokenizer.from_pretrained(MODEL), 512)[None]
    trainers = {
        "eager": Trainer(model, lambda model: model, tokens),
        "Inductor": Trainer(model, torch.compile, tokens),
        "opbridge": Trainer(model, partial(torch.compile, backend="opbridge"), tokens),
    }
    exact = trainers["eager"].gradient(autocast=False)
    errors = {
        name: float((x.gradient() - exact).norm() / exact.norm()) for name, x in trainers.items()
    }
    if not errors["opbridge"] < 2 * errors["eager"]:
        raise RuntimeError(f"The gradients' errors against float32 are {errors}.")
    times = compare({name: trainer.step for name, trainer in trainers.items()})
    print_table(
        "A step with PyTorch's fused AdamW",
        ["Model", "Time (ms)", "opbridge's speed-up", "The gradient's error against float32"],
        (
            [name, 1e3 * times[name], times[name] / times["opbridge"], errors[name]]
            for name in times
        ),
    )


if __name__ == "__main__":
    main()
