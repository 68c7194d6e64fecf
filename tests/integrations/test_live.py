"""Findings are told while training goes on, and are not taken back."""

import threading
import time

import pytest
import torch

import gradsight as gs
from gradsight._recording.sinks import live


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(live, "_INTERVAL", 0.0)
    monkeypatch.setattr(live, "_HEAD_START", 60.0)


def train_until(is_done, step):
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end
        step()
        time.sleep(0.002)


def test_a_finding_is_told_once_and_stands_after_the_run_has_recovered(tiny, tmp_path):
    torch.manual_seed(2)
    (model, optimizer), told = tiny.tiny(), []
    optimizer.param_groups[0]["lr"] = 1e-9
    with gs.watch(model, dir=tmp_path, on_finding=told.append):
        train_until(lambda: told, lambda: tiny.step(model, optimizer))
        optimizer.param_groups[0]["lr"] = 0.02
        for _ in range(3000):
            tiny.step(model, optimizer)
    assert told[0].code == "learning-rate-low"
    assert len({each.code for each in told}) == len(told)
    [kept] = (x for x in gs.diagnose(tmp_path).findings if x.code == "learning-rate-low")
    assert kept.severity == "warning"
    assert "As the run stood at step" in kept.message


def test_a_healthy_run_is_told_nothing(tiny, tmp_path):
    torch.manual_seed(0)
    (model, optimizer), told = tiny.tiny(), []
    with gs.watch(model, dir=tmp_path, on_finding=told.append):
        for _ in range(200):
            tiny.step(model, optimizer)
            time.sleep(0.015)
    assert told == []


def test_a_listener_that_raises_costs_one_warning(tiny, tmp_path):
    (model, optimizer), was_called = tiny.tiny(), threading.Event()
    optimizer.param_groups[0]["lr"] = 0

    def listener(finding):
        was_called.set()
        raise KeyError("mine")

    with pytest.warns(gs.GradsightWarning, match="on_finding raised KeyError") as caught:  # noqa: SIM117
        with gs.watch(model, dir=tmp_path, on_finding=listener):
            train_until(was_called.is_set, lambda: tiny.step(model, optimizer))
    assert len(caught) == 1


@pytest.mark.slow
def test_run_prints_a_finding_before_the_script_ends(programs):
    programs.write(
        """
        import time
        from tiny import step, tiny
        model, optimizer = tiny()
        optimizer.param_groups[0]["lr"] = 0
        for _ in range(3000):
            step(model, optimizer)
            time.sleep(0.02)
        """
    )
    with programs.start("-m", "gradsight", "run", "train.py") as process:
        line = next(line for line in process.stderr if line.startswith(("error", "warning")))
        assert process.poll() is None
        process.kill()
    assert "not-updated" in line
