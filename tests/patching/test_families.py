"""A patched model of each family computes what the plain one does."""

import copy

import pytest
import torch

import opbridge
from patching.models import (
    EVERY_OP,
    FAMILIES,
    WORDS,
    assert_same_step,
    loss_and_gradients,
    make_batch,
    make_config,
    make_pair,
    ops_called,
    transformers,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient(family, device):
    patched, plain = (each.to(device) for each in make_pair(family))
    batch = make_batch(device)
    assert_same_step(patched, plain, batch)
    gated = "geglu" if family.startswith("Gemma") else "swiglu"
    assert ops_called(patched, batch) == EVERY_OP - {"swiglu"} | {gated}
    assert ops_called(plain, batch) == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences_with_positions_of_their_own(family):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 0, 1, 0, 1]])
    tokens = torch.randint(3, WORDS, positions.shape)
    labels = tokens.where(positions > 0, -100)
    batch = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    assert_same_step(*make_pair(family), batch)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3"])
@pytest.mark.parametrize("mode", ["bfloat16", "autocast", "float32 norms"])
def test_narrow_types_are_as_near_to_float32(family, mode, device):
    pair, batch = [each.to(device) for each in make_pair(family)], make_batch(device)
    exact = torch.cat([x.flatten() for x in loss_and_gradients(pair[1], batch)])
    errors, dtypes = [], []
    for model in pair:
        for x in model.parameters() if mode != "autocast" else []:
            x.data = x.data if mode == "float32 norms" and x.dim() == 1 else x.data.bfloat16()
        seen = []
        for layer in model.modules():
            if "RMSNorm" in type(layer).__name__:
                layer.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y.dtype))
        with torch.autocast(device, torch.bfloat16, enabled=mode != "bfloat16"):
            results = loss_and_gradients(model, batch)
        errors.append((torch.cat([x.flatten() for x in results]) - exact).norm())
        dtypes.append(seen + [x.dtype for x in results])
    assert dtypes[0] == dtypes[1]
    assert errors[0] < 2 * errors[1]


def test_the_arguments_of_the_loss():
    pair, batch = make_pair(), make_batch()
    for options in [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch["labels"].flip(1)},
        {"ignore_index": 5, "labels": batch["labels"].clamp(min=5)},
        {"logits_to_keep": 4, "labels": batch["labels"][:, -4:]},
    ]:
        assert_same_step(*pair, batch | options)


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 5}, {"num_items_in_batch": 0}])
def test_every_label_ignored(options):
    batch = make_batch() | options
    batch["labels"].fill_(-100)
    actual, expected = (loss_and_gradients(model, batch) for model in make_pair())
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_label_out_of_range_raises():
    batch = make_batch()
    batch["labels"][0, 3] = WORDS
    with pytest.raises(RuntimeError, match=f"holds {WORDS} .* out of range"):
        make_pair()[0](**batch)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Phi3"])
def test_evaluation_and_generation_have_logits(family):
    pair, batch = make_pair(family), make_batch()

    def assert_same_logits(**inputs):
        torch.testing.assert_close(*(each(**inputs).logits for each in pair), rtol=1e-4, atol=1e-4)

    assert_same_logits(input_ids=batch["input_ids"])
    with torch.no_grad():
        assert_same_logits(**batch)
    for model in pair:
        model.eval()
    assert_same_logits(**batch)
    prompt = {name: batch[name].flip(1) for name in ("input_ids", "attention_mask")}
    assert torch.equal(
        *(each.generate(**prompt, max_new_tokens=6, use_cache=True) for each in pair)
    )


def test_a_training_steps_logits_say_how_to_get_them():
    patched, plain = make_pair()
    batch = make_batch()
    output = patched(**batch, output_hidden_states=True)
    assert list(output) == list(plain(**batch, output_hidden_states=True))
    for logits in output.logits, output["logits"], patched(**batch, return_dict=False)[1]:
        for use in [
            lambda x: x.shape,
            lambda x: x[..., :-1, :],
            lambda x: x / 2,
            lambda x: torch.argmax(x, -1),
            lambda x: torch.nn.functional.log_softmax(x, -1),
        ]:
            with pytest.raises((RuntimeError, AttributeError), match="loss=False"):
                use(logits)
    assert opbridge.patch(patched, loss=False).left_alone.keys() == {""}
    assert patched(**batch).logits.shape == (2, 9, WORDS)


def test_gemma3_with_a_vision_tower():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=make_config("Gemma3"), vision_config=vision, mm_tokens_per_image=4
    )
    plain = transformers.Gemma3ForConditionalGeneration(config)
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_("language_model" in name)
    patched = copy.deepcopy(plain)
    report = opbridge.patch(patched)
    assert all("vision_tower" in name or name == "" for name in report.left_alone)
    batch = make_batch()
    assert_same_step(patched, plain, batch | {"token_type_ids": torch.zeros_like(batch["labels"])})
