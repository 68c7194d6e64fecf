"""Whatever a loop does, watching changes no weight, and a number is right or absent with a warning.

GRADSIGHT_LOOPS=2000 tries that many loops in each mode.
"""

import os
import re
import warnings
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import gradsight as gs
from tests.loops import in_jax, in_torch, on_a_tape, programs

MODES = {
    "torch": (in_torch.Job, 60),
    "tape": (on_a_tape.EagerJob, 25),
    "traced steps": (on_a_tape.TracedSteps, 6),
    "traced gradients": (on_a_tape.TracedGradients, 6),
    "jitted steps": (in_jax.JittedSteps, 4),
    "jitted gradients": (in_jax.JittedGradients, 3),
}


def train(job_class, loop, watch):
    """The weights before each step, and after the last."""
    history = [programs.initial_weights()]
    cut = loop.resumes_at or 0
    for steps in filter(None, [loop.steps[:cut], loop.steps[cut:]]):
        job = job_class(loop, history[-1])
        with watch(job.model):
            for step in steps:
                job.take(step)
                history.append(job.weights())
    return history


def expected(job, loop, history):
    """By optimizer, step, name and kind."""
    counts, numbers = Counter(), {}
    for step, before, after in zip(loop.steps, history, history[1:], strict=False):
        if step.is_skipped:
            continue
        at = loop.optimizer(step), counts[loop.optimizer(step)]
        counts[at[0]] += 1
        losses, activation, activation_grad, gradients = programs.account(step, before)
        numbers[*at, "loss", "scalar"] = job.combine_losses(losses)
        if at[1] % loop.every == 0:
            numbers[*at, "hidden", "activation"] = activation
            numbers[*at, "hidden", "activation_grad"] = activation_grad
            for i in loop.trained(step):
                numbers[*at, job.names[i], "weight"] = job.as_stored(before[i])
                numbers[*at, job.names[i], "weight_grad"] = job.as_stored(gradients[i])
                numbers[*at, job.names[i], "update"] = job.as_stored(after[i] - before[i])
    return numbers


def recorded(folder):
    run = gs.load(folder)
    losses = run.scalars().query("name == 'loss'")
    found = {(x.optimizer, x.step, "loss", "scalar"): x.value for x in losses.itertuples()}
    for x in run.stats().itertuples():
        if x.name == "hidden" or x.kind in ("weight", "weight_grad", "update"):
            found[x.optimizer, x.step, x.name, x.kind] = x
    return found


def assert_right_or_warned(job, loop, folder):
    loop = job.adapted(loop) if hasattr(job, "adapted") else loop
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gs.GradsightWarning)
        history = train(job, loop, lambda model: gs.watch(model, dir=folder, every=loop.every))
    told = [str(each.message) for each in caught if each.category is gs.GradsightWarning]
    told = [text for text in told if not re.search("is attempt|resume at|on the stride", text)]
    assert not any("failed while" in text for text in told), told
    assert not told or any(map(job.may_warn, loop.steps)), told

    unwatched = train(job, loop, lambda model: nullcontext())
    for ours, theirs in zip(history[-1], unwatched[-1], strict=True):
        if job in (in_torch.Job, on_a_tape.EagerJob):
            np.testing.assert_array_equal(ours, theirs)
        else:  # reading a tensor may keep Grappler from fusing through it
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)

    wanted, found = expected(job, loop, history), recorded(folder)
    if hasattr(job, "optimizer_names"):
        found = {(job.optimizer_names(loop)[key[0]], *key[1:]): row for key, row in found.items()}
    assert found.keys() <= wanted.keys()
    absent = wanted.keys() - found.keys()
    assert not absent or told, absent
    assert not any(kind in ("weight", "update") for *_, kind in absent)
    for key, row in found.items():
        if key[-1] == "scalar":
            assert row == pytest.approx(wanted[key], rel=1e-5), key
        else:
            norm = float(np.linalg.norm(values := wanted[key]))
            assert (row.count, row.norm) == (values.size, pytest.approx(norm, rel=1e-4)), key
            assert row.max == pytest.approx(values.max(), abs=1e-4 * norm), key


@pytest.mark.parametrize("mode", MODES)
def test_generated_loops(mode, tmp_path_factory):
    job, count = MODES[mode]

    @settings(
        max_examples=int(os.environ.get("GRADSIGHT_LOOPS", count)),
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
        report_multiple_bugs=False,
    )
    @given(programs.loops())
    def holds(loop):
        assert_right_or_warned(job, loop, tmp_path_factory.mktemp("loop"))

    holds()
