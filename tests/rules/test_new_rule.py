"""A rule is one file, and edits no list. docs/architecture.md walks through this one."""

import numpy as np
import pytest
import torch

import gradsight as gs
from gradsight._rules.registry import RULES, Rule, all_rules
from tests.synthetic import Recording


@pytest.fixture(autouse=True)
def forget_new_rules():
    known = set(all_rules())
    yield
    for code in set(RULES) - known:
        del RULES[code]


def define_huge_weights():
    rule = Rule("huge-weights", explains=["runaway"])

    def judge(name, size):
        if size > 100:
            message = f"{name!r} has a root mean square of {size:.3g}."
            yield rule.finding("warning", name, message, "Start from smaller weights.")

    @rule.on_step(order=75)
    def in_step(case):
        for name in case.first.names("weight"):
            yield from judge(name, np.sqrt(np.mean(case.first[name, "weight"] ** 2)))

    @rule.on_run(order=55)
    def in_run(history):
        for name in history.names("weight"):
            yield from judge(name, history.series(name, "weight").rms[0])


def test_a_rule_from_this_file_runs_in_check_and_in_diagnose(tmp_path):
    define_huge_weights()
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(model.weight, 500)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    checked = gs.check(step, torch.eye(2))
    with gs.watch(model, dir=tmp_path):
        step(torch.eye(2))
    for report in (checked, gs.diagnose(tmp_path)):
        assert [(f.code, f.name) for f in report.findings] == [("huge-weights", "weight")]
    assert "huge-weights" not in str(gs.diagnose(tmp_path, ignore="huge-weights"))


def test_a_failing_rule_is_listed_and_a_cause_is_as_serious_as_its_symptom(tmp_path):
    def finds(code, severity):
        return lambda _: [gs.Finding(code, severity, None, "Seen.", "Mend.")]

    Rule("broken").on_run(1)(lambda _: 1 / 0)
    Rule("cause", explains=["runaway"]).on_run(2)(finds("cause", "warning"))
    Rule("symptom", symptom="stuck").on_run(3)(finds("symptom", "error"))
    with Recording(tmp_path) as run:
        run.step(loss=1)
    report = gs.diagnose(tmp_path)
    assert [(f.code, f.severity) for f in report.findings] == [("cause", "error")]
    assert "It also explains symptom" in report.findings[0].message
    assert any("broken: the rule failed (ZeroDivisionError" in each for each in report.unchecked)
