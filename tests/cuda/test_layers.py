"""Training through layers whose CUDA kernels give other side results than their CPU ones."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import opbridge

NARROW, WIDE = torch.bfloat16, torch.float32


def attend(backend, **options):
    def run(_, x):
        bias = {"attn_mask": x.detach()[..., : x.shape[-2]]} if not options else {}
        with sdpa_kernel(backend) if x.is_cuda else contextlib.nullcontext():
            return F.scaled_dot_product_attention(x / 2, x.sin(), x.cos(), **options, **bias)

    return run


def plainly(layer, x):
    return layer(x)


def counted(x, count):
    return torch.arange(count, device=x.device)


def conv_and_norm():
    """A bias before the norm would have a gradient of 0, which is all rounding."""
    return nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8))


HEADS, IMAGES = [1, 2, 48, 64], [3, 4, 6, 6]
#: What makes the layer, how it is called, and its input's shape and dtype.
CASES = {
    "causal cuDNN attention": (
        nn.Identity, attend(SDPBackend.CUDNN_ATTENTION, is_causal=True), HEADS, NARROW
    ),
    "masked cuDNN attention": (nn.Identity, attend(SDPBackend.CUDNN_ATTENTION), HEADS, NARROW),
    "flash attention": (
        nn.Identity, attend(SDPBackend.FLASH_ATTENTION, is_causal=True), HEADS, NARROW
    ),
    "efficient attention": (nn.Identity, attend(SDPBackend.EFFICIENT_ATTENTION), HEADS, WIDE),
    "batch norm": (conv_and_norm, plainly, IMAGES, WIDE),
    "channels last": (
        lambda: conv_and_norm().to(memory_format=torch.channels_last), plainly, IMAGES, NARROW
    ),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), plainly, IMAGES, WIDE),
    "group norm": (lambda: nn.GroupNorm(2, 4), plainly, IMAGES, WIDE),
    "RMS norm": (lambda: nn.RMSNorm(64), plainly, HEADS, NARROW),
    "log sigmoid": (nn.LogSigmoid, plainly, IMAGES, WIDE),
    "LSTM cell": (lambda: nn.LSTMCell(6, 6), lambda f, x: f(x, (x.sin(), x / 2))[0], [3, 6], WIDE),
    "GRU cell": (lambda: nn.GRUCell(6, 6), lambda f, x: f(x, x.sin()), [3, 6], WIDE),
    "embedding bag": (
        lambda: nn.EmbeddingBag(9, 6), lambda f, x: f(counted(x, 9).view(3, 3)) * x, [3, 6], WIDE
    ),
    "widening softmax": (nn.Identity, lambda _, x: x.softmax(1, dtype=WIDE), [3, 50], torch.half),
    "cross entropy": (nn.Identity, lambda _, x: F.cross_entropy(x, counted(x, 3)), [3, 50], WIDE),
    "FFT": (nn.Identity, lambda _, x: torch.fft.rfftn(x).abs(), IMAGES, WIDE),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_backend_gives_eagers_gradients(name, gpu):
    make, call, shape, dtype = CASES[name]
    layer = make().to(gpu, dtype)
    x = torch.randn(shape, device=gpu, dtype=dtype, requires_grad=True)

    def results(run, layer):
        y = run(layer, x)
        upstream = counted(y, y.numel()).cos().view(y.shape).to(y.dtype)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)

    torch.compiler.reset()
    expected = results(call, copy.deepcopy(layer))
    for got, wanted in zip(
        results(torch.compile(call, backend="opbridge", fullgraph=True), layer),
        expected,
        strict=True,
    ):
        tolerance = (2e-3 if dtype is WIDE else 5e-2) * wanted.abs().max().item()
        assert tolerance > 0
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


def test_a_long_column_is_summed_as_a_tree(gpu):
    x = torch.full((2**15, 8200), 0.1, device=gpu)
    exact = torch.full_like(x[0], len(x) * x[0, 0].item())
    torch.testing.assert_close(opbridge.compile(lambda x: x.sum(0), x)(x), exact, atol=0, rtol=2e-6)
