"""Tiny models of each family, and the comparison of a patched one with its original."""

import copy

import pytest
import torch

import opbridge

transformers = pytest.importorskip("transformers")

WORDS = 67
#: Settings that make each family's peculiarities matter.
FAMILIES = {
    "Llama": {"mlp_bias": True, "tie_word_embeddings": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {},
    "Qwen3": {"head_dim": 12},
    "Gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "Gemma3": {"head_dim": 8, "final_logit_softcapping": 3.0},
    "Phi3": {"partial_rotary_factor": 0.5},
}


def make_config(family, **changes):
    sizes = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 40}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    name = "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config"
    settings = sizes | counts | tokens | {"initializer_range": 0.3, "use_cache": False}
    return getattr(transformers, name)(**settings | FAMILIES[family] | changes)


def make_model(family="Llama", **changes):
    model = getattr(transformers, f"{family}ForCausalLM")(make_config(family, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2 * (parameter.dim() == 1))
    return model


def make_pair(family="Llama", **changes):
    """A patched model and a plain one."""
    plain = make_model(family, **changes)
    patched = copy.deepcopy(plain)
    assert not opbridge.patch(patched).left_alone
    return patched, plain


def make_batch(device="cpu"):
    """One sequence is padded."""
    tokens = torch.randint(3, WORDS, (2, 9), device=device)
    mask = torch.ones_like(tokens)
    mask[1, 6:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return [loss, *(x.grad for x in model.parameters() if x.requires_grad)]


def assert_same_step(patched, plain, batch=None, tolerance=1e-4):
    batch = batch or make_batch()
    actual, expected = (loss_and_gradients(each, batch) for each in (patched, plain))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm() + 1e-6


def ops_called(model, batch=None):
    """The bundled ops that one forward pass runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**batch or make_batch())
    names = {event.name for event in profile.events()}
    ours = {name.partition("::")[2] for name in names if name.startswith("opbridge_ops::")}
    return {name for name in ours if not name.startswith("_")}


EVERY_OP = {"rms_norm", "swiglu", "rope", "linear_cross_entropy"}
