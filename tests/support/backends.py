"""What the tests of the backends share."""

import re

import pytest
import torch

import opbridge

HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
needs_native = pytest.mark.skipif(not HAS_AVX2, reason="the native backend needs AVX2")


def offloaded(net):
    """Such as ["native.conv2d_bias_relu"]."""
    return re.findall(r"^  offloaded (\S+) ", net.explain(), re.MULTILINE)


def composites(net):
    return [name.partition(".")[2] for name in offloaded(net)]


def transforms(net):
    return net.explain().count("layout_transform")


def assert_like_eager(net, model, *inputs):
    with torch.no_grad():
        results, expected = net(*inputs), model(*inputs)
    torch.testing.assert_close(
        results, expected, rtol=1e-4, atol=1e-4, equal_nan=True, check_stride=True
    )


def checked(model, *inputs, freeze=True, dynamic_shapes=None):
    """The compiled model, once it has matched eager. What a function closes over is constant."""
    net = opbridge.compile(model, inputs, dynamic_shapes, freeze)
    assert_like_eager(net, model, *inputs)
    return net


def weight(*shape):
    """Keeps the variance of a layer's input."""
    return torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5


def with_statistics(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()
