"""Patched models with the Trainer and with peft."""

import copy

import pytest
import torch

import opbridge
from patching.models import (
    EVERY_OP,
    WORDS,
    assert_same_step,
    make_model,
    make_pair,
    ops_called,
    transformers,
)

peft = pytest.importorskip("peft")


def examples():
    """Their numbers of labels differ, so a mean of means would be another loss."""
    rows = torch.randint(3, WORDS, (12, 8), generator=torch.Generator().manual_seed(0))
    labels = [row.where(torch.arange(8) > at % 6, -100) for at, row in enumerate(rows)]
    return [{"input_ids": x, "labels": y, "note": ""} for x, y in zip(rows, labels, strict=True)]


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(-1)[:, :-1] == results.label_ids[:, 1:]).mean()}


def train(model, folder, is_ours, resume=None, **settings):
    """The figures of each step, and those of an evaluation."""
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
        **settings,
    )
    optimizer = opbridge.optim.AdamW, {"lr": 0.01, "eps": 1e-3}
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(),
        compute_metrics=accuracy,
        optimizer_cls_and_kwargs=optimizer if is_ours else None,
    )
    trainer.train(resume)
    scores = trainer.evaluate(examples())
    steps = [row for row in trainer.state.log_history if "loss" in row]
    assert len(steps) == 3
    figures = [row[name] for row in steps for name in ("loss", "grad_norm")]
    return [*figures, scores["eval_loss"], scores["eval_accuracy"]]


def test_the_trainer_accumulates_evaluates_and_resumes(tmp_path):
    patched, plain = make_pair()
    resumed = copy.deepcopy(patched)
    expected = pytest.approx(train(plain, tmp_path / "plain", False), rel=1e-3)
    assert train(patched, tmp_path / "ours", True, gradient_checkpointing=True) == expected
    assert train(resumed, tmp_path / "on", True, str(tmp_path / "plain/checkpoint-2")) == expected
    torch.testing.assert_close(patched.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


def test_the_trainers_mixed_precision_keeps_the_patch(tmp_path):
    patched, plain = make_pair()
    expected = train(plain, tmp_path, False, bf16=True)
    assert train(patched, tmp_path, True, bf16=True)[:-1] == pytest.approx(expected[:-1], rel=0.1)
    assert ops_called(patched.train()) == EVERY_OP
    opbridge.unpatch(patched)
    assert ops_called(patched) == set()


def test_the_trainer_with_our_backend(tmp_path):
    torch.compiler.reset()
    patched, plain = make_pair(num_hidden_layers=1)
    with pytest.raises(ValueError, match="not a valid DynamoBackend"):
        train(plain, tmp_path, False, torch_compile_backend="opbridge")
    patched.compile(backend="opbridge")
    expected = train(plain, tmp_path, False)
    assert train(patched, tmp_path, True) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("settings", "fuses"),
    [
        ({"target_modules": "all-linear"}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "norm"]}, False),
    ],
)
def test_adapters(when, settings, fuses):
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        return peft.get_peft_model(model, config)

    plain = make_model("Qwen2")
    patched = copy.deepcopy(plain)
    if when == "before":
        opbridge.patch(patched)
    patched, plain = adapt(patched), adapt(plain)
    if when == "after":
        assert len(opbridge.patch(patched).left_alone) == (0 if fuses else 1)
    assert ops_called(patched) == (EVERY_OP if fuses else EVERY_OP - {"linear_cross_entropy"})
    assert_same_step(patched, plain)
