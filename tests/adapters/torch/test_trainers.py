"""Real Lightning and Hugging Face jobs, against the same training written out by hand."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers

import gradsight as gs
from tests.adapters.torch import lightning_program, lora_program

LORA_LAYER = "base_model.model.transformer.h.5.attn.c_attn.lora_B.default"


@dataclass
class Step:
    loss: float
    gradients: dict  # before clipping
    activation: torch.Tensor  # of one layer, in all micro-batches


def by_hand(program, model, batches, loss_of, layer):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer, steps, outputs = torch.optim.SGD(trained.values(), program.RATE), [], []
    model.get_submodule(layer).register_forward_hook(lambda *call: outputs.append(call[2].detach()))
    for start in range(0, len(batches), program.MICRO_BATCHES):
        optimizer.zero_grad()
        outputs.clear()
        own = batches[start : start + program.MICRO_BATCHES]
        loss = sum(map(loss_of, own)) / len(own)
        loss.backward()
        gradients = {name: p.grad.clone() for name, p in trained.items()}
        steps.append(Step(loss.item(), gradients, torch.cat(outputs)))
        assert torch.nn.utils.clip_grad_norm_(trained.values(), program.CLIP) > program.CLIP
        optimizer.step()
    return steps


def check_record(folder, steps, layer):
    run = gs.load(folder)
    assert run.steps() == list(range(len(steps)))
    np.testing.assert_allclose(run.scalars("loss")["value"], [s.loss for s in steps], rtol=1e-5)
    assert sorted(run.names("weight_grad")) == sorted(steps[0].gradients)
    activations = run.stats(layer, "activation")
    assert activations["count"].tolist() == [s.activation.numel() for s in steps]
    np.testing.assert_allclose(activations["norm"], [s.activation.norm() for s in steps], rtol=1e-4)
    for number, step in enumerate(steps):
        expected = step.gradients[f"{layer}.weight"]
        actual = run.tensor(f"{layer}.weight", "weight_grad", number)
        assert np.linalg.norm(actual - expected.numpy()) < 1e-4 * expected.norm()
    return run


def run_command(program, layer, folder):
    """Returns the table and the trained weights."""
    options = ["--dir", "run", "--tensors", f"{layer}.weight"]
    command = [sys.executable, "-m", "gradsight", "run", *options, program.__file__]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "GradsightWarning" not in done.stderr
    return done.stdout + done.stderr, torch.load(folder / "trained.pt")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def classifier():
    """The steps by hand, and the weights after an unwatched fit."""
    model, unwatched = lightning_program.Classifier(), lightning_program.Classifier()
    lightning_program.fit(unwatched)
    batches = lightning_program.batches()
    steps = by_hand(lightning_program, model, batches, model.training_step, "encoder.0")
    return steps, unwatched.state_dict()


def check_classifier(folder, steps):
    run = check_record(folder, steps, "encoder.0")
    assert run.names("activation_grad") == ["encoder.0", "encoder.1", "encoder", "head"]


def test_lightning_by_watch(classifier, tmp_path):
    steps, weights = classifier
    model = lightning_program.Classifier()
    with gs.watch(model, dir=tmp_path, tensors="encoder.0.weight"):
        lightning_program.fit(model)
    assert_same(model.state_dict(), weights)
    check_classifier(tmp_path, steps)
    logged = gs.load(tmp_path).scalars("val_loss")
    assert logged["step"].tolist() == [0, 2]
    assert logged["value"].iloc[-1] == model.trainer.callback_metrics["val_loss"].item()


def test_the_trainers_validation_loss_is_picked_up(tmp_path):
    config = transformers.GPT2Config(vocab_size=1000, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=4, eval_strategy="steps", eval_steps=2, save_strategy="no",
        report_to=[], disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    model, examples = transformers.GPT2LMHeadModel(config), lora_program.examples()
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
    with gs.watch(model, dir=tmp_path / "run"):
        trainer.train()
    entries = (each for each in trainer.state.log_history if "eval_loss" in each)
    logged = gs.load(tmp_path / "run").scalars("eval_loss")[["step", "value"]]
    assert logged.values.tolist() == [[each["step"] - 1, each["eval_loss"]] for each in entries]


@pytest.mark.slow
def test_lightning_by_run(classifier, tmp_path):
    steps, weights = classifier
    table, trained = run_command(lightning_program, "encoder.0", tmp_path)
    assert_same(trained, weights)
    check_classifier(tmp_path / "run", steps)
    assert "encoder.0" in table


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """The steps by hand, and the adapter after an unwatched fit."""
    model, unwatched = lora_program.load(), lora_program.load()
    lora_program.fit(unwatched, tmp_path_factory.mktemp("trainer"))

    def loss_of(example):
        ids = example["input_ids"]
        return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:])

    steps = by_hand(lora_program, model, lora_program.examples(), loss_of, LORA_LAYER)
    return steps, lora_program.trained(unwatched)


def check_lora(folder, steps):
    names = check_record(folder, steps, LORA_LAYER).names("activation_grad")
    assert {":output:logits", "base_model.model.transformer.h.0", LORA_LAYER} <= set(names)
    assert not [name for name in names if "#" in name]


@pytest.mark.slow
def test_hugging_face_by_watch(lora, tmp_path):
    steps, weights = lora
    model = lora_program.load()
    with gs.watch(model, dir=tmp_path / "run", tensors=f"{LORA_LAYER}.weight"):
        logged = lora_program.fit(model, tmp_path)
    assert_same(lora_program.trained(model), weights)
    check_lora(tmp_path / "run", steps)
    np.testing.assert_allclose(gs.load(tmp_path / "run").scalars("loss")["value"], logged, 1e-6)


@pytest.mark.slow
def test_hugging_face_by_run(lora, tmp_path):
    steps, weights = lora
    table, trained = run_command(lora_program, LORA_LAYER, tmp_path)
    assert_same(trained, weights)
    check_lora(tmp_path / "run", steps)
    assert "gradient" in table
    show = [sys.executable, "-m", "gradsight", "show", "--all", tmp_path / "run"]
    table = subprocess.run(
        show, capture_output=True, text=True, check=True, env=os.environ | {"COLUMNS": "200"}
    ).stdout
    rows = [line for line in table.splitlines() if ".lora_B.default " in line]
    assert len(rows) == 6 and all("%" in row for row in rows)  # each beside its numbers
