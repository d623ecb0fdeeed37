"""Small models with random weights, and with OPBRIDGE_TEST_PRETRAINED set, the benchmark's own."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import opbridge
from support import ROOT
from support.backends import (
    assert_like_eager,
    checked,
    composites,
    needs_native,
    transforms,
    with_statistics,
)

FREE = torch.export.Dim.DYNAMIC

RUN_AFRESH = """
import sys, torch, opbridge
net = opbridge.load_graph(sys.argv[1])
torch.save([net(*inputs) for inputs in torch.load(sys.argv[2])], sys.argv[2])
"""


def run_afresh(net, cases, folder):
    files = [folder / "net.opb", folder / "tensors.pt"]
    net.save(files[0])
    torch.save(cases, files[1])
    subprocess.run([sys.executable, "-c", RUN_AFRESH, *files], check=True)
    return torch.load(files[1])


class Picked(nn.Module):
    def __init__(self, model, field):
        super().__init__()
        self.model, self.field = with_statistics(model), field

    def forward(self, *inputs):
        return self.model(*inputs)[self.field]


@needs_native
def test_a_resnet_has_one_transform_and_nothing_between_its_convolutions(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic"
    )
    model = Picked(transformers.ResNetForImageClassification(config), "logits")
    net = checked(model, torch.randn(2, 3, 64, 64), dynamic_shapes=[({0: FREE, 2: FREE, 3: FREE},)])
    block = ["conv2d_bias_relu", "conv2d_bias_add_relu"]
    assert composites(net) == [
        "conv2d_bias_relu",
        "max_pool2d",
        *block,
        block[0],
        "conv2d_bias",
        block[1],
        "dense_bias",
    ]
    assert transforms(net) == 1
    assert "aten::" not in net.explain()
    # PyTorch 2.11 traces pooling only for extents of the example's parity.
    cases = [(torch.randn(1, 3, 99, 72),), (torch.randn(5, 3, 35, 48),)]
    for inputs, result in zip(cases, run_afresh(net, cases, tmp_path), strict=True):
        assert_like_eager(net, model, *inputs)
        assert torch.equal(result, net(*inputs))


@needs_native
def test_an_encoder_layer_is_four_products_and_one_attention():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=96,
    )
    model = Picked(transformers.BertModel(config, add_pooling_layer=False), "last_hidden_state")
    # PyTorch 2.11 traces an idle dropout as a copy, and the add then joins the norm instead.
    layer = model.model.encoder.layer[0]
    layer.output.dropout = layer.attention.output.dropout = nn.Identity()

    def text(batch, length):
        return torch.randint(50, (batch, length)), (torch.rand(batch, length) < 0.8).long()

    net = checked(model, *text(2, 9), dynamic_shapes=[({0: FREE, 1: FREE},) * 2])
    assert composites(net) == [
        "dense_bias",
        "attention",
        "dense_bias_add",
        "dense_bias_gelu",
        "dense_bias_add",
    ]
    for batch, length in [(1, 1), (1, 70), (5, 33)]:
        assert_like_eager(net, model, *text(batch, length))


def test_a_large_bundle_stays_in_its_file_and_notices_if_that_is_overwritten(tmp_path):
    model, x, path = nn.Linear(600, 600), torch.randn(3, 600), tmp_path / "net.opb"
    checked(model, x).save(path)
    saved = path.read_bytes()
    net = opbridge.load_graph(path)
    net.save(path)
    path.unlink()
    assert_like_eager(pickle.loads(pickle.dumps(net)), model, x)
    net.save(path)
    assert path.read_bytes() == saved

    net = opbridge.load_graph(path)
    for content in (bytes(len(saved)), b""):
        path.write_bytes(content)
        assert_like_eager(net, model, x)
        with pytest.raises(RuntimeError, match=r"net\.opb: the file has been overwritten"):
            net.save(tmp_path / "copy.opb")


@pytest.mark.skipif(not os.environ.get("OPBRIDGE_TEST_PRETRAINED"), reason="downloads 800 MB")
@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "mobilenet", "minilm", "distilbert", "vit"]
)
def test_a_pretrained_model_matches_eager_at_changing_shapes(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import model_zoo

    model = model_zoo.build(name)
    net = opbridge.compile(model, model_zoo.inputs(name, 2), model_zoo.dynamic_shapes(name), True)
    if name.startswith(("resnet", "mobilenet")):
        assert transforms(net) == 1
    cases = [model_zoo.inputs(name, batch, tokens) for batch, tokens in [(1, 301), (3, 7)]]
    for inputs, result in zip(cases, run_afresh(net, cases, tmp_path), strict=True):
        expected = model(*inputs)
        assert torch.equal(result, net(*inputs))
        assert (result - expected).abs().max() <= model_zoo.TOLERANCE * expected.abs().max()
