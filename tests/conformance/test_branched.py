"""The branched network gives the same numbers and the same facts in every mode."""

from functools import cache

import numpy as np
import pytest

import gradsight as gs
from gradsight._adapters.stored_facts import read_facts
from gradsight._core.facts import LayerFacts, LossFacts, TensorFacts, WeightFacts
from gradsight._core.walk import reachable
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


LAYER_FACTS = {
    "conv": ("convolution", "linear"), "norm": ("batch_norm", None), "embed": ("lookup", None),
    "squash": ("activation", "tanh"), "shared": ("product", "linear"),
    "shared#2": ("product", "linear"), "score": ("product", "linear"),
}  # fmt: skip


@pytest.fixture(scope="module")
def facts(run):
    return read_facts(run._reader.description().facts)


def test_what_feeds_each_layer(mode, facts):
    for layer, inputs in reference.INPUTS.items():
        given = facts.of(mode.names.get(layer, layer), TensorFacts).inputs
        if mode.has_layers:
            assert given == (inputs or [":input:0" if layer == "conv" else ":input:1"]), layer
        elif inputs:  # a graph's layer is several ops
            earlier = reachable(given, lambda name: facts.of(name, TensorFacts).inputs)
            assert {mode.names[name] for name in inputs} <= set(earlier), layer


def test_what_each_layer_and_loss_is(mode, facts):
    assert facts.framework.micro_batch_losses == ("sum" if mode.sums_losses else "mean")
    assert facts.of(mode.names.get("squash", "squash"), LayerFacts).activation == "tanh"
    if mode.has_layers:
        for name, expected in LAYER_FACTS.items():
            layer = facts.of(name, LayerFacts)
            assert (layer.role, layer.activation, layer.is_library) == (*expected, True), name
        heads = {
            facts.of(name, LossFacts).loss_kind: facts.of(name, TensorFacts).inputs
            for name in (":target:0", ":target:1")
        }
        assert heads == {"distance": ["score"], "sparse": ["label"]}


def test_the_roles_of_the_axes(mode, run, facts):
    for layer in reference.INPUTS:
        name = mode.names.get(layer, layer)
        axes, shape = facts.of(name, TensorFacts), run.tensor(name, "activation", 0).shape
        assert shape[axes.feature_axis] == {"score": 1, "label": 2}.get(layer, 3), layer
        assert axes.batch_axis == 0 or (axes.batch_axis is None and len(shape) > 2), layer
    reshaped = [] if mode.has_layers else ["conv/kernel"]  # before its op, which hides its layout
    for weight in {"conv/kernel", "score/kernel", "label/kernel", "embed/embeddings"} - {*reshaped}:
        name = mode.names.get(weight, weight)
        known = facts.of(name, WeightFacts)
        assert run.tensor(name, "weight", 0).shape[known.unit_axis] == reference.SHAPES[weight][-1]
        assert known.layer == weight.partition("/")[0] or not mode.has_layers
