import keras
import pytest

import gradsight as gs
from tests.rules.step.healthy import MODELS

SEEDS = [0, pytest.param(1, marks=pytest.mark.slow)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_gets_a_note_at_most(name, seed):
    keras.utils.set_random_seed(seed)
    step = MODELS[name]()
    report = gs.check(*step)
    assert seed or all(each.variables for each in gs.objectives(*step))
    assert {finding.severity for finding in report.findings} <= {"note"}, str(report)
    assert not report.unchecked, str(report)
