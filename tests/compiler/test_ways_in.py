"""Exported programs, keywords, buffers that are held twice, and code that only Dynamo can read."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import opbridge
from support.backends import HAS_AVX2


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, y, *, scale):
        self.calls += 1
        return {"z": (self.inner(x) - y) * scale + self.calls}


def scaled_inputs(rows):
    return (torch.randn(rows, 4), torch.randn(rows, 3)), {"scale": torch.randn(3)}


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_program_brings_its_shapes_and_state(strict, tmp_path):
    rows = Dim("rows", max=50)
    shapes = {"x": {0: rows}, "y": {0: rows}, "scale": None}
    program = torch.export.export(Scaled(), *scaled_inputs(5), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    reference = torch.export.load(tmp_path / "model.pt2").module()
    nets = opbridge.compile(program), opbridge.compile(torch.export.load(tmp_path / "model.pt2"))
    for args, kwargs in map(scaled_inputs, [9, 1, 50]):
        wanted = reference(*args, **kwargs)
        for net in nets:
            torch.testing.assert_close(net(*args, **kwargs), wanted)
    assert program.state_dict["calls"] == 3
    args, kwargs = scaled_inputs(51)
    with pytest.raises(RuntimeError, match="traced for"):
        nets[0](*args, **kwargs)
    assert "inner.0" in nets[0].profile(args[0][:2], args[1][:2], **kwargs).by_module()


def test_a_programs_own_assumptions_are_checked():
    class Branch(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 == 0 else x - 1

    program = torch.export.export(Branch(), (torch.ones(6),), dynamic_shapes=[{0: Dim.AUTO}])
    net = opbridge.compile(program)
    assert net(torch.ones(9)).sum() == 18
    with pytest.raises(RuntimeError, match="Compile"):
        net(torch.ones(4))


def test_only_a_program_needs_no_example():
    with pytest.raises(TypeError, match="needs example inputs"):
        opbridge.compile(torch.exp)


def test_keywords_reach_the_model_as_keywords():
    model = nn.Identity()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: ((), {"input": kwargs["input"] * 2}), with_kwargs=True
    )
    assert opbridge.compile(model, {"input": torch.ones(1)})(input=torch.ones(1)) == 2

    args, kwargs = scaled_inputs(2)
    named = {"y": args[1], **kwargs, "x": args[0]}
    module = torch.export.export(Scaled(), (), named).module()
    with torch.no_grad():
        got = opbridge.compile(module, named, freeze=True)(**named)
        torch.testing.assert_close(got, module(**named))


class Counter(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)

    def forward(self, x):
        return self.total.add_(x) * 2


class Sharing(nn.Module):
    """One buffer, in two modules and in a list."""

    def __init__(self):
        super().__init__()
        self.listed = [torch.zeros(2)]
        self.first, self.second = Counter(self.listed[0]), Counter(self.listed[0])

    def forward(self, x):
        self.listed[0].mul_(3)
        return self.first(x) + self.second(x) + self.listed[0]


def test_a_buffer_that_is_held_in_several_places_is_one_tensor():
    model, twin, x = Sharing(), Sharing(), torch.ones(2)
    net = opbridge.compile(model, x)
    for _ in range(2):
        torch.testing.assert_close((net(x), model.listed), (twin(x), twin.listed))
    model.listed[0] = torch.zeros(2)
    with pytest.raises(RuntimeError, match="has changed"):
        net(x)


class WithNumpy(nn.Module):
    def __init__(self, logs):
        super().__init__()
        self.logs, self.seen = logs, []

    def forward(self, x):
        if self.logs:
            self.seen.append(x)
        return torch.from_numpy(np.exp(x.numpy())) + len(self.seen)


def test_dynamo_reads_what_export_cannot_run():
    x = torch.randn(3)
    torch.testing.assert_close(opbridge.compile(WithNumpy(False), x)(x + 1), (x + 1).exp())
    with pytest.raises(RuntimeError):
        opbridge.compile(WithNumpy(True), x)


@torch.no_grad()
def test_a_llama_decodes_from_a_bundle_with_no_aten_step(tmp_path):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, **sizes, num_attention_heads=4, num_key_value_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    ours, theirs = (TorchExportableModuleWithStaticCache(model, 1, 300, "cpu") for _ in range(2))

    def token(position):
        return {"input_ids": torch.tensor([[position]]), "cache_position": torch.tensor([position])}

    opbridge.compile(ours, token(0)).save(tmp_path / "step.opb")
    net = opbridge.load_graph(tmp_path / "step.opb")
    for position in range(5):
        torch.testing.assert_close(net(**token(position)), theirs(**token(position)))
    assert "aten::" not in net.explain() or not HAS_AVX2
    assert "clone" not in net.explain()


def test_a_programs_keywords_have_no_places():
    class Digits(nn.Module):
        def forward(self, a, b, c):
            return a + 10 * b + 100 * c

    a, b, c = torch.arange(1.0, 4.0)
    net = opbridge.compile(torch.export.export(Digits(), (a,), {"c": c, "b": b}))
    assert net(a, b=b, c=c) == 321
    with pytest.raises(TypeError, match="the first 1 by either"):
        net(a, b, c)


def test_numpys_memory_is_live_and_its_state_is_refused():
    array, x = np.ones(1, "f"), torch.ones(1)
    net = opbridge.compile(lambda x: x * torch.from_numpy(array), x)
    array[:] = 3
    assert net(x) == 3

    def counts(x):
        array[0] += 1
        return x * torch.from_numpy(array)

    for function in counts, lambda x: x + np.random.rand(), lambda x: x + random.random():
        with pytest.raises(RuntimeError, match="may change a later call"):
            opbridge.compile(function, x)
    assert array[0] == 3
    with pytest.raises(RuntimeError, match="numpy"):
        opbridge.compile(lambda x: torch.from_numpy(x.numpy() / 3), torch.tensor([2**24 + 1]))
