"""The models that benchmarks/models.py times, and their files for each runtime."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import opbridge

PRETRAINED = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "vit": "google/vit-base-patch16-224",
}
TEXT_MODELS = ("minilm", "distilbert")
TOKENS = 128

#: Of the largest magnitude in eager's result.
TOLERANCE = 1e-4


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class ImageClassifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images).logits


def _random_mobilenet() -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = timm.create_model("mobilenetv2_100")
    # With its initial statistics, the signal would vanish on its way through the layers.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    return model


def build(name: str) -> nn.Module:
    model: nn.Module
    if name == "mobilenet":
        model = _random_mobilenet()
    elif name.startswith("resnet"):
        model = timm.create_model(f"hf-hub:{PRETRAINED[name]}", pretrained=True)
    else:
        if name in TEXT_MODELS:
            model = TextEncoder(transformers.AutoModel.from_pretrained(PRETRAINED[name]))
        else:
            loader = transformers.AutoModelForImageClassification
            model = ImageClassifier(loader.from_pretrained(PRETRAINED[name]))
    return model.eval().requires_grad_(False)


def inputs(name: str, batch: int, tokens: int = TOKENS) -> tuple[Tensor, ...]:
    """The last text of the batch ends in padding."""
    generator = torch.Generator().manual_seed(batch)
    if name not in TEXT_MODELS:
        return (torch.randn(batch, 3, 224, 224, generator=generator),)
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[-1, tokens - tokens // 4 :] = 0
    return torch.randint(1000, 20000, (batch, tokens), generator=generator), mask


def dynamic_shapes(name: str) -> tuple[dict[int, Any], ...]:
    free = torch.export.Dim.DYNAMIC
    return ({0: free, 1: free},) * 2 if name in TEXT_MODELS else ({0: free},)


def multiply_adds(model: nn.Module, arguments: tuple[Tensor, ...]) -> int:
    """In its convolutions, matmuls and attention, each as it is defined."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with FlopCounterMode(display=False) as counter:
            model(*arguments)
        return int(counter.get_total_flops()) // 2


def export(name: str, batches: list[int], folder: Path) -> None:
    """Writes a bundle, an ONNX file, and each batch's inputs and eager result, if absent."""
    model, example = functools.cache(lambda: build(name)), inputs(name, 2)
    if not (bundle := folder / f"{name}.opb").exists():
        opbridge.compile(model(), example, dynamic_shapes(name), freeze=True).save(bundle)
    if not (onnx := folder / f"{name}.onnx").exists():
        names = ({0: "batch", 1: "tokens"},) * 2 if name in TEXT_MODELS else ({0: "batch"},)
        torch.onnx.export(model(), example, onnx, dynamic_shapes=names, verbose=False)
    for batch in batches:
        if not (case := folder / f"{name}-{batch}.npz").exists():
            arguments = inputs(name, batch)
            arrays = [x.numpy() for x in arguments]
            work = multiply_adds(model(), arguments)
            np.savez(case, *arrays, expected=model()(*arguments).numpy(), multiply_adds=work)
