"""Each kind of fault, in each way of training, at a step that the schedule does not record."""

import os
import warnings
from contextlib import nullcontext

import numpy as np
import pytest

import gradsight as gs
from tests.incidents import in_keras, in_torch, job
from tests.incidents.job import BAD_EXAMPLE, BAD_STEP

MODES = in_keras.MODES | (in_torch.MODES if os.environ["KERAS_BACKEND"] == "tensorflow" else {})
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def caught(mode, fault, folder):
    """The one incident, which one warning has told of. Also the state that training ended in."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        state = mode.train(*job.data(fault), lambda target: gs.watch(target, dir=folder, every=40))
    texts = [str(each.message) for each in told if each.category is gs.GradsightWarning]
    warning, *others = [text for text in texts if "torch.compile" not in text]
    assert not others
    [incident] = gs.load(folder).incidents()
    assert (incident.step, incident.examples) == (BAD_STEP, [BAD_EXAMPLE]), incident.finding
    assert incident.reproduced, incident.finding
    assert f"step {BAD_STEP}" in warning and f"example {BAD_EXAMPLE}" in warning
    assert incident.finding in gs.diagnose(folder).findings
    return incident, state


@every_mode
@pytest.mark.parametrize("fault", ["input", "target"])
def test_the_batch_brought_it(fault, mode, tmp_path):
    incident, _ = caught(mode, fault, tmp_path)
    assert (incident.cause, incident.finding.name) == ("non-finite", f":{fault}")
    for name, values in zip((":input", ":target"), job.data(fault), strict=True):
        np.testing.assert_array_equal(incident.batch[name], values[BAD_STEP])


@every_mode
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_an_op_made_it(fault, mode, tmp_path):
    incident, _ = caught(mode, fault, tmp_path)
    assert np.isfinite(incident.snapshot.loss) == (fault == "backward")
    if mode.has_ops:
        assert job.line_of(incident.finding.source).endswith(f"# {fault}\n")
    else:
        assert incident.finding.name == "scaled"


@every_mode
def test_a_spike_is_replayed_and_training_keeps_its_bits(mode, tmp_path):
    incident, state = caught(mode, "spike", tmp_path)
    assert (incident.cause, incident.finding.code) == ("spike", "loss-spike")
    assert "came back after 1 step" in incident.finding.message
    run = gs.load(tmp_path)
    assert run.steps() == [0, 40, *range(BAD_STEP + 1, job.STEPS)]
    unwatched = mode.train(*job.data("spike"), nullcontext)
    for ours, theirs in zip(state, unwatched, strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=0 if mode.is_exact else 1e-4, atol=0 if mode.is_exact else 1e-6
        )

    norms = run.scalars("grad_norm").set_index("step").value
    assert norms.index.tolist() == list(range(job.STEPS))
    recorded = run.stats(kind="weight_grad").groupby("step").norm.agg(np.linalg.norm)
    np.testing.assert_allclose(norms[recorded.index], recorded, rtol=1e-5)
    if "clip_factor" in set(run.scalars().name):
        factors = run.scalars("clip_factor").set_index("step").value
        assert factors.index.tolist() == norms.index[norms > 1].tolist()
        np.testing.assert_allclose(factors, 1 / norms[factors.index], rtol=1e-4)
