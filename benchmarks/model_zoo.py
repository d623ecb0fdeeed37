"""The models that benchmarks/models.py times, and their files for each runtime."""

import functools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
import transformers
from matplotlib import cbook, image
from torch import Tensor, nn

import opbridge

PRETRAINED = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "dinov2": "facebook/dinov2-small",
}
TEXT_MODELS = ("minilm", "distilbert", "mpnet")
#: The others have hardly any dense layers, which are all that int8 serves.
TRANSFORMERS = (*TEXT_MODELS, "vit", "dinov2")
TOKENS = 128

#: In float32, of the largest magnitude in eager's result.
TOLERANCE = 1e-4


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class ImageModel(nn.Module):
    """Gives a classifier's logits, or an encoder's last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images)[0]


def _random_mobilenet() -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = timm.create_model("mobilenetv2_100")
    # With its initial statistics, the signal would vanish on its way through the layers.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(*inputs("mobilenet", 8))
    return model


def build(name: str) -> nn.Module:
    model: nn.Module
    if name == "mobilenet":
        model = _random_mobilenet()
    elif name.startswith("resnet"):
        model = timm.create_model(f"hf-hub:{PRETRAINED[name]}", pretrained=True)
    elif name == "vit":
        loader = transformers.AutoModelForImageClassification
        model = ImageModel(loader.from_pretrained(PRETRAINED[name]))
    else:
        encoder = transformers.AutoModel.from_pretrained(PRETRAINED[name])
        model = TextEncoder(encoder) if name in TEXT_MODELS else ImageModel(encoder)
    return model.eval().requires_grad_(False)


def real_tokens(tokenizer: Any, count: int, topic: str = "specialnames") -> Tensor:
    """From the part of Python's reference manual that comes with the interpreter."""
    text = " ".join(topics[topic].split())
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"][:count])


def _real_images(batch: int) -> Tensor:
    """Crops of matplotlib's sample photograph, which are others for each batch size."""
    path = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photo = torch.tensor(image.imread(path)).permute(2, 0, 1) / 255
    generator = torch.Generator().manual_seed(batch)
    corners = torch.randint(0, 128, (batch, 2), generator=generator).tolist()
    crops = torch.stack([photo[:, y : y + 384, x : x + 384] for y, x in corners])
    return (F.interpolate(crops, 224, mode="bilinear", antialias=True) - 0.45) / 0.25


def inputs(name: str, batch: int, tokens: int = TOKENS, **choice: str) -> tuple[Tensor, ...]:
    """The last text of the batch ends in padding."""
    if name not in TEXT_MODELS:
        return (_real_images(batch).contiguous(),)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[name])
    ids = real_tokens(tokenizer, batch * tokens, **choice).view(batch, tokens)
    ids[:, 0] = ids[0, 0]  # Each text starts with the tokenizer's mark.
    mask = torch.ones_like(ids)
    mask[-1, tokens - tokens // 4 :] = 0
    return ids, mask


def dynamic_shapes(name: str) -> tuple[dict[int, Any], ...]:
    free = torch.export.Dim.DYNAMIC
    return ({0: free, 1: free},) * 2 if name in TEXT_MODELS else ({0: free},)


def export(name: str, batches: list[int], folder: Path) -> None:
    """Writes the bundles, the ONNX files, and each batch's inputs and eager result, if absent.

    The example that precisions are chosen on is none of the inputs that errors are measured on.
    """
    model, example = functools.cache(lambda: build(name)), inputs(name, 2, topic="compound")
    for precision in ["float32", "bfloat16"] + ["int8"] * (name in TRANSFORMERS):
        if not (bundle := folder / f"{name}-{precision}.opb").exists():
            shapes = dynamic_shapes(name)
            opbridge.compile(model(), example, shapes, True, precision=precision).save(bundle)
    if not (onnx := folder / f"{name}-float32.onnx").exists():
        names = ({0: "batch", 1: "tokens"},) * 2 if name in TEXT_MODELS else ({0: "batch"},)
        torch.onnx.export(
            model(), example, onnx, dynamic_shapes=names, external_data=False, verbose=False
        )
    if name in TRANSFORMERS and not (narrow := folder / f"{name}-int8.onnx").exists():
        _quantize_onnx(onnx, narrow)
    for batch in batches:
        if not (case := folder / f"{name}-{batch}.npz").exists():
            arguments = inputs(name, batch)
            np.savez(case, *(x.numpy() for x in arguments), expected=model()(*arguments).numpy())


def _quantize_onnx(source: Path, target: Path) -> None:
    """With ONNX Runtime's defaults, after the preprocessing that its manual asks for."""
    from onnxruntime import quantization

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_dynamic(target, target, op_types_to_quantize=["MatMul"])
