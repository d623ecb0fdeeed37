"""What a patch changes, what it leaves alone, and what happens to the model afterwards."""

import copy
import inspect
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import opbridge
from patching.models import (
    EVERY_OP,
    assert_same_step,
    make_batch,
    make_config,
    make_model,
    make_pair,
    ops_called,
    transformers,
)
from support import ROOT

llama = transformers.models.llama.modeling_llama


def test_only_the_classes_of_this_instance_change():
    model, calls = make_model(), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    shared, state = dict(vars(llama)), model.state_dict(keep_vars=True)
    classes, random = [type(layer) for layer in model.modules()], torch.get_rng_state()
    report = opbridge.patch(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), random)
    assert all(vars(llama)[name] is value for name, value in shared.items())
    assert list(model.state_dict()) == list(state)
    assert all(x is state[name] and x.grad is None for name, x in model.named_parameters())
    assert inspect.signature(model.forward) == inspect.signature(make_model().forward)
    assert report.swapped["model.layers.1.mlp"] == "swiglu"
    assert str(report).splitlines()[-1].split() == ["LlamaRMSNorm", "5", "rms_norm"]

    assert opbridge.patch(model) == report
    assert ops_called(model) == EVERY_OP
    assert calls == [1]
    opbridge.unpatch(model)
    assert [type(layer) for layer in model.modules()] == classes
    assert ops_called(model) == set()


def test_a_stored_pickle_of_a_patched_layer():
    """It is never made again."""
    norm = torch.load(ROOT / "tests/patching/data/norm_version_1.pt", weights_only=False)
    assert type(norm) is not llama.LlamaRMSNorm
    torch.testing.assert_close(norm(torch.full((1, 4), 3.0)), torch.arange(4.0)[None])


def test_copies_pickles_and_saved_models(tmp_path):
    patched, plain = make_pair()
    torch.save(patched, file := io.BytesIO())
    file.seek(0)
    for twin in copy.deepcopy(patched), torch.load(file, weights_only=False):
        assert ops_called(twin) == EVERY_OP
        assert_same_step(twin, plain)
        opbridge.unpatch(twin)
        assert type(twin) is type(plain)
    assert ops_called(patched) == EVERY_OP
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same_step(loaded, plain)


def test_a_model_without_weights_under_other_modes():
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        model = transformers.Qwen3ForCausalLM(make_config("Qwen3")).bfloat16()
        assert not opbridge.patch(model).left_alone
        assert model.model.norm(torch.ones(2, 32)).is_meta


class ScaledHead(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0.25


def scale_the_head(model, _):
    model.lm_head.__class__ = ScaledHead


def hook_the_head(model, _):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 0.5)


def change_the_loss(model, _):
    model.loss_function = lambda logits, **_: logits.square().mean()


def scale_logits_in_the_class(_, monkeypatch):
    def scaled(self, input_ids=None, attention_mask=None, labels=None, **options):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        logits = self.lm_head(hidden) * 0.9
        loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    monkeypatch.setattr(llama.LlamaForCausalLM, "forward", scaled)


def change_the_shared_loss(_, monkeypatch):
    def smoothed(logits, labels, *_, **__):
        return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)

    monkeypatch.setattr(transformers.loss.loss_utils, "fixed_cross_entropy", smoothed)


def change_the_activations(model, _):
    for layer in model.model.layers:
        layer.mlp.act_fn = nn.Mish()


def hook_the_activations(model, _):
    for layer in model.model.layers:
        layer.mlp.act_fn.register_forward_hook(lambda _, __, y: y.clamp(max=0.5))


def change_the_norms_gradient(_, monkeypatch):
    def forward(self, x):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon)
        return x * scale.detach() * self.weight

    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", forward)


def move_eps(_, monkeypatch):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon) * self.weight

    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", forward)


def replace_the_rotation(_, monkeypatch):
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))


def replace_the_half_turn(_, monkeypatch):
    monkeypatch.setattr(llama, "rotate_half", lambda x: x.flip(-1))


CHANGES = {
    scale_the_head: ("linear_cross_entropy", "not a plain nn.Linear"),
    hook_the_head: ("linear_cross_entropy", "its head has hooks"),
    change_the_loss: ("linear_cross_entropy", "loss function of its own"),
    scale_logits_in_the_class: ("linear_cross_entropy", "values differ"),
    change_the_shared_loss: ("linear_cross_entropy", "values differ"),
    change_the_activations: ("swiglu", "its activation is Mish"),
    hook_the_activations: ("swiglu", "its activation has hooks"),
    change_the_norms_gradient: ("rms_norm", "gradients differ"),
    move_eps: ("rms_norm", "values differ"),
    replace_the_rotation: ("rope", "values differ"),
    replace_the_half_turn: ("rope", "differ"),
}


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_changed_layer_runs_as_it_is(change, when, monkeypatch):
    lost, reason = CHANGES[change]
    patched, plain = make_pair()
    if when == "before":
        opbridge.unpatch(patched)
    for model in patched, plain:
        change(model, monkeypatch)
    if when == "before":
        reasons = opbridge.patch(patched.eval()).left_alone.values()
        patched.train()
        assert reasons
        assert all(reason in each for each in reasons)
    assert ops_called(patched) == EVERY_OP - {lost}
    assert_same_step(patched, plain)


def test_settings_and_weights_that_change_later():
    pair = make_pair("Gemma2")
    for model in pair:
        torch.manual_seed(0)
        model.config.final_logit_softcapping = 0.5
        model.model.norm.eps = 3.0
        model.resize_token_embeddings(80, mean_resizing=False)
    assert_same_step(*pair)


def test_a_layers_helpers_that_change_later():
    pair = make_pair("Gemma2")
    for model in pair:
        first = model.model.layers[0]
        model.model.norm._norm = torch.tanh
        first.mlp.act_fn.act = torch.relu
        changed = {"_norm": lambda _, x: x.sin()}
        first.input_layernorm.__class__ = type("Mine", (type(first.input_layernorm),), changed)
    assert_same_step(*pair)


def test_a_mode_that_changes_pytorchs_functions():
    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * 0.9 if func in (nn.functional.linear, nn.functional.silu) else result

    pair = make_pair()
    with Rounding():
        assert_same_step(*pair)
    with torch.device("cpu"):
        assert ops_called(pair[0]) == EVERY_OP


@pytest.mark.parametrize("when", ["before", "after"])
def test_parametrizations(when):
    patched, plain = make_pair()
    if when == "before":
        opbridge.unpatch(patched)
    for model in patched, plain:
        parametrize.register_parametrization(model.model.norm, "weight", nn.Tanh())
    if when == "before":
        assert opbridge.patch(patched).left_alone == {"model.norm": "it has parametrizations"}
    assert_same_step(patched, plain)
    opbridge.unpatch(patched)
    parametrize.remove_parametrizations(patched.model.norm, "weight")
    assert b"opbridge" not in pickle.dumps(patched)
    assert type(pickle.loads(pickle.dumps(patched)).model.norm) is llama.LlamaRMSNorm


def test_other_models_are_reported():
    class Mine(llama.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    assert opbridge.patch(Mine(make_config("Llama"))).left_alone == {
        "": "its class has a forward of its own"
    }
    settings = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.GraniteConfig(**settings, num_hidden_layers=1, logits_scaling=8.0)
    for model in transformers.GraniteForCausalLM(config), nn.Linear(2, 2):
        report = opbridge.patch(model)
        assert not report.swapped
        assert "left alone: it is not from Llama, Mistral" in str(report)


def test_a_missing_transformers_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install 'transformers"):
        opbridge.patch(nn.Linear(2, 2))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    patched, plain = make_pair()
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_step(patched, plain)


@pytest.mark.parametrize(("family", "backend"), [("Gemma2", "aot_eager"), ("Phi3", "opbridge")])
def test_torch_compile_has_one_graph(family, backend, device):
    torch.compiler.reset()
    patched, plain = (each.to(device) for each in make_pair(family, num_hidden_layers=1))
    compiled, batch = torch.compile(patched, backend=backend, fullgraph=True), make_batch(device)
    assert_same_step(compiled, plain, batch | {"num_items_in_batch": torch.tensor(30)})
    with pytest.raises(AttributeError, match="loss=False"):
        compiled(**batch, num_items_in_batch=torch.tensor(30)).logits.float()
