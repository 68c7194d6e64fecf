"""What holds for incidents in any framework, shown in PyTorch, and what is particular to it."""

import json
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import gradsight as gs
from gradsight._adapters.torch.ops import op_log
from gradsight._adapters.torch.tensors import device, transfer
from gradsight._recording.incidents import keeper, replay
from tests.incidents import in_torch, job

pytestmark = pytest.mark.filterwarnings("ignore:gradsight. training (went non-finite|spiked)")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def train(folder, spoil, steps=48, model=None, take=None, **options):
    """`spoil(step, x, y)` changes a batch. `take(loss, optimizer)` takes the step, or does not."""
    model, generator = model or network(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gs.watch(model, dir=folder, **{"every": 1000} | options):
        for step in range(steps):
            x = torch.randn(8, 4, generator=generator)
            y = x[:, :2] + torch.randn(8, 2, generator=generator)
            spoil(step, x, y)
            optimizer.zero_grad()
            (take or plain_step)(mse_loss(model(x), y), optimizer)
    return gs.load(folder)


def plain_step(loss, optimizer):
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()


def nan_at(*steps):
    return lambda step, x, y: step in steps and x[5].fill_(torch.nan)


def huge_at(*steps, rows=(2,)):
    return lambda step, x, y: step in steps and y.index_fill_(0, torch.tensor(rows), 300)


def dropped_for_its_loss(loss, optimizer):
    if loss.isfinite():
        plain_step(loss, optimizer)


def dropped_for_its_gradient(loss, optimizer):
    loss.backward()
    if nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0).isfinite():
        optimizer.step()


@pytest.mark.parametrize("take", [dropped_for_its_loss, dropped_for_its_gradient])
def test_each_dropped_batch_is_noted_at_the_step_that_it_would_have_been(take, tmp_path):
    run = train(tmp_path, nan_at(*range(9, 100, 10)), 100, take=take)
    incidents = run.incidents()
    assert [each.step for each in incidents] == list(range(9, 91, 9))
    assert all(each.examples == [5] for each in incidents)
    assert [each.batch is not None for each in incidents] == [True] * 3 + [False] * 7
    assert "incidents=3 are kept whole" in incidents[3].finding.message
    assert run.scalars("dropped_batches").value.sum() == 10
    assert "and 10 in all" in gs.diagnose(run).findings[0].message


def test_a_first_nan_is_kept_after_any_number_of_spikes(tmp_path):
    def spoil(*batch):
        huge_at(35, 40, 45, 50)(*batch), nan_at(55)(*batch)

    found = [(x.step, x.snapshot is not None) for x in train(tmp_path, spoil, 60).incidents()]
    assert found == [(35, True), (40, True), (45, True), (50, False), (55, True)]


@pytest.mark.parametrize(("rows", "examples"), [((1, 6), [1, 6]), (tuple(range(8)), [])])
def test_a_few_bad_examples_are_told_from_a_whole_batch(rows, examples, tmp_path):
    [incident] = train(tmp_path, huge_at(40, rows=rows)).incidents()
    assert incident.examples == examples
    assert ("whole batch" in incident.finding.message) == (not examples)


def test_a_leap_of_the_rate_is_named_as_what_led_there(tmp_path):
    def take(loss, optimizer):
        steps.append(loss)
        optimizer.param_groups[0]["lr"] = 0.01 if len(steps) <= 40 else 50
        loss.backward()
        optimizer.step()

    steps = []
    spike, nan = train(tmp_path, nan_at(), 70, take=take).incidents()
    assert (spike.step, spike.examples, nan.cause) == (41, [], "non-finite")
    assert "from 0.01 to 50 at step 40" in spike.finding.message
    assert "did not come back" in spike.finding.message


def test_slow_growth_is_named_with_the_step_at_which_it_began(tmp_path):
    def take(loss, optimizer):
        steps.append(None)
        (loss * 1.5 ** max(len(steps) - 50, 0)).backward()
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()

    steps = []
    message = train(tmp_path, nan_at(), 290, take=take).incidents()[-1].finding.message
    assert any(f"Growth led there: since step {step}," in message for step in range(50, 56))


def test_an_overflow_that_loss_scaling_skips_is_no_incident_unless_it_goes_on(tmp_path):
    def scaled(scaler, extra=lambda loss: 0):
        def take(loss, optimizer):
            scaler.scale(loss.half().float() + extra(loss)).backward()
            scaler.step(optimizer)
            scaler.update()

        return take

    run = train(tmp_path / "a", nan_at(), take=scaled(torch.amp.GradScaler("cpu", 2.0**20)))
    assert run.scalars("skipped").value.sum() > 2 and run.incidents() == []
    never = scaled(torch.amp.GradScaler("cpu"), lambda loss: (0 * loss).sqrt())
    [incident] = train(tmp_path / "b", nan_at(), take=never).incidents()
    assert (incident.step, incident.finding.name) == (19, "sqrt")
    assert "skipped 20 steps in a row" in incident.finding.message


def test_the_users_hooks_and_counters_do_not_see_the_replay(tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model, seen = Counting(4, 2), []
    model.register_forward_hook(lambda *_: seen.append("forward"))
    model.weight.register_hook(lambda _: seen.append("backward"))
    [incident] = train(tmp_path, huge_at(40), model=model).incidents()
    assert incident.reproduced and (model.calls, len(seen)) == (48, 96)


def test_a_hook_that_is_part_of_the_model_is_run(tmp_path):
    model = network()
    model[0].register_forward_hook(lambda _, __, out: 100 * out.exp())
    assert train(tmp_path, huge_at(40), model=model).incidents()[0].reproduced


def test_a_replay_that_gives_another_loss_claims_no_op(tmp_path):
    class Noisy(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            return out * rng.normal() + (0 * out if len(x[x == 0]) else out.exp()).sqrt()

    rng = np.random.default_rng(0)
    run = train(tmp_path, lambda step, x, y: step == 3 and x[0].zero_(), 5, Noisy(4, 2))
    [incident] = run.incidents()
    assert (incident.reproduced, incident.finding.name, incident.finding.source) == (
        False,
        None,
        None,
    )
    assert incident.batch[":input"].shape == (8, 4)


def test_bare_tensors_and_a_loss_written_inline(tmp_path):
    w = torch.ones(4, 1, requires_grad=True)
    with gs.watch(w, dir=tmp_path):
        for x in torch.tensor(job.data("backward")[0])[job.BAD_STEP - 1 :]:
            loss = (x @ w).abs().log().mean()  # the fault
            loss.backward()
            w.data -= 0.01 * w.grad
            w.grad = None
    [incident] = gs.load(tmp_path).incidents()
    assert (incident.step, incident.examples, incident.finding.name) == (1, [5], "log")
    assert job.line_of(incident.finding.source).endswith("# the fault\n")


def test_a_row_of_ignored_labels_under_the_trainer(tmp_path):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(20, (12, 6))
    labels = ids.index_fill(0, torch.tensor(10), -100)

    class PerExample(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            logits, wanted = model(inputs["input_ids"]).logits.mT, inputs["labels"]
            losses = cross_entropy(logits, wanted, reduction="none")
            return (losses.sum(1) / (wanted != -100).sum(1)).mean()

    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
    )
    examples = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    with gs.watch(model, dir=tmp_path / "run"):
        PerExample(model, arguments, train_dataset=examples).train()
    [incident] = gs.load(tmp_path / "run").incidents()
    assert (incident.step, incident.examples, incident.finding.name) == (2, [2], ":target")
    assert "ignore_index" in incident.finding.message and incident.reproduced
    np.testing.assert_array_equal(incident.batch[":target"], labels[8:])


def test_ignored_labels_that_the_model_takes_as_an_argument(tmp_path):
    class WithLoss(nn.Linear):
        def forward(self, x, y):
            return cross_entropy(super().forward(x).mT, y, ignore_index=-1)

    model = WithLoss(4, 3)
    with gs.watch(model, dir=tmp_path):
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2, 5, 4), torch.full((2, 5), -1)).backward()
        optimizer.step()
    [incident] = gs.load(tmp_path).incidents()
    assert incident.finding.name == ":target" and "ignore_index" in incident.finding.message


def test_past_the_limits_on_size_statistics_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "LARGEST_BATCH", 100)
    monkeypatch.setattr(replay, "MEMORY", 100)
    model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 2))
    [incident] = train(tmp_path, huge_at(40), model=model).incidents()
    assert incident.batch is None and "batch is not kept" in incident.finding.message
    assert incident.examples == [2] and ("0", "activation") in incident.snapshot.unkept
    assert incident.snapshot.summary("0", "activation").moments.size == 4000


def test_without_incidents_nothing_is_held_and_nothing_is_claimed_of_unseen_steps(tmp_path):
    run = train(tmp_path, nan_at(3), 6, incidents=0)
    assert run.incidents() == [] and not (tmp_path / "incidents").exists()
    assert "were not recorded" in gs.diagnose(run).findings[0].message
    assert len(run.scalars("grad_norm")) == 6


def test_an_accelerator_is_waited_for_once_a_step(tmp_path, monkeypatch):
    copies, real = [], transfer.to_host
    monkeypatch.setattr(device, "CPU_IS_HOST", False)
    monkeypatch.setattr(transfer, "to_host", lambda x, wait: copies.append(None) or real(x, wait))
    counts = []
    train(tmp_path, lambda *_: counts.append(len(copies)), 6)
    assert np.diff(counts)[1:].tolist() == [1] * 4


def test_each_group_has_its_rate(tmp_path):
    model = network()
    groups = [{"params": model[i].parameters(), "lr": rate} for i, rate in ((0, 0.5), (2, 0.25))]
    with gs.watch(model, dir=tmp_path):
        plain_step(model(torch.ones(4)).sum(), torch.optim.SGD(groups))
    rates = gs.load(tmp_path).scalars("learning_rate*")
    assert dict(rates[["name", "value"]].values) == {"learning_rate": 0.5, "learning_rate:1": 0.25}


def test_a_running_total_of_the_losses_keeps_no_batch_alive(tmp_path):
    def take(loss, optimizer):
        total[0] = total[0] + loss
        plain_step(loss, optimizer)
        alive.append(sum(not each.expired() for each in storages))

    total, alive, storages = [0], [], []
    note = torch.multiprocessing.reductions.StorageWeakRef
    train(tmp_path, lambda _, x, y: storages.append(note(x.untyped_storage())), 10, take=take)
    assert max(alive) <= 2


def test_a_rerun_hides_the_incidents_of_the_attempt_before(tmp_path):
    train(tmp_path, nan_at(3), 5)
    with warnings.catch_warnings(action="ignore"):
        assert train(tmp_path, nan_at(), 5).incidents() == []
    assert len(gs.load(tmp_path, attempt=0).incidents()) == 1


def test_a_damaged_file_costs_only_the_arrays(tmp_path):
    run = train(tmp_path, nan_at(3), 5)
    next(tmp_path.glob("incidents/*.npz")).write_bytes(b"PK")
    with pytest.warns(gs.GradsightWarning, match="npz"):
        [incident] = run.incidents()
    assert (incident.examples, incident.batch) == ([5], None)


KILLED = """
import os, signal, sys
import gradsight as gs
from tests.incidents import in_torch, job
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step

steps = []
def kill(*_):
    steps.append(None)
    if len(steps) > job.BAD_STEP:
        os.kill(os.getpid(), signal.SIGKILL)

after_step(kill)
in_torch.loop(*job.data("forward"), lambda model: gs.watch(model, dir=sys.argv[1], every=40))
"""
WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "tensorflow", "keras", "jax"]))
from gradsight._cli import main
main()
"""


@pytest.mark.slow
def test_it_outlives_a_kill_and_opens_with_no_framework(tmp_path):
    def command(*words, typed=""):
        words = [sys.executable, "-c", WITHOUT_FRAMEWORKS, *map(str, words)]
        return subprocess.run(words, input=typed, capture_output=True, text=True)

    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    [finding, *_] = json.loads(command("diagnose", tmp_path, "--json").stdout)["findings"]
    assert (finding["step"], finding["name"]) == (job.BAD_STEP, "log")
    assert finding["source"].startswith(in_torch.__file__) and "example 5" in finding["message"]

    shown = command(
        "debug", tmp_path, typed="pt log[5]\nlt -f has_inf_or_nan\nni log\nrun\n"
    ).stdout
    assert "torch.log(10 + x[:, :1])" in shown and "nan" in shown
    assert shown.count("Error") == 1 and "no training goes on" in shown
    assert "--step takes one of 43" in command("debug", tmp_path, "--step", 7).stderr


def test_a_replay_that_fails_to_see_its_ops_names_none(tmp_path, monkeypatch):
    monkeypatch.setattr(op_log.OpLog, "_add", lambda *_: 1 / 0)
    (incident,) = train(tmp_path, nan_at(3), steps=5).incidents()
    assert not incident.reproduced
    assert "ZeroDivisionError" in incident.finding.message
