"""The branched network gives the same numbers and the same facts in every mode."""

from functools import cache

import numpy as np
import pytest

import gradsight as gs
from tests.conformance.branched import reference
from tests.conformance.branched.modes import MODES


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture(scope="module")
def run(mode, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    mode.train(lambda target: gs.watch(target, dir=folder, tensors="*"), **mode.options)
    return gs.load(folder)


@cache
def expected(micro_batches=1, clips=False):
    return list(reference.training(micro_batches, clips))


def test_losses_equal_the_reference(mode, run):
    losses = [loss for loss, _ in expected(**mode.options)]
    np.testing.assert_allclose(run.scalars("loss").value, losses, rtol=1e-5)


def test_tensors_equal_the_reference(mode, run):
    for step, (_, tensors) in enumerate(expected(**mode.options)):
        for (name, kind), values in tensors.items():
            if kind == "activation_grad" and mode.sums_losses:
                values = values / mode.options.get("micro_batches", 1)
            actual = run.tensor(mode.names.get(name, name), kind, step)
            # An update is a difference of float32 weights, which are about 1 in size.
            tolerance = 1e-5 * np.abs(values).max() + 2e-7 * (kind == "update")
            wanted = mode.laid_out(name, values)
            np.testing.assert_allclose(actual, wanted, 0, tolerance, err_msg=f"{name} {kind}")


def test_neurons_lie_on_the_feature_axis(mode, run):
    _, tensors = expected(**mode.options)[0]
    for layer in reference.INPUTS:
        values = tensors[layer, "activation"]
        sizes = np.sqrt(np.square(values).reshape(-1, values.shape[-1]).mean(0))
        rows = run.neurons(mode.names.get(layer, layer), "activation").query("step == 0")
        np.testing.assert_allclose(rows.rms, sizes, rtol=1e-4, err_msg=layer)


def test_each_layer_comes_after_those_that_feed_it(mode, run):
    place = {name: place for place, name in enumerate(run.names("activation"))}
    for layer, inputs in reference.INPUTS.items():
        for feeder in inputs or ():
            assert place[mode.names.get(feeder, feeder)] < place[mode.names.get(layer, layer)]
