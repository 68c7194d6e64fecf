"""Tensor and pipeline parallelism under torchrun, against one unwatched process."""

import numpy as np
import pytest
import torch

import gradsight as gs
from tests.adapters.torch import model_parallel_program as program
from tests.adapters.torch.test_ranks import assert_statistics_match, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model_parallel")
    done = torchrun(folder, program.__file__)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def reference():
    """Arrays by (step, name, kind), and the loss."""
    model, (x, y) = program.network(), program.batch()
    outputs = {"0": model[0](x)}
    outputs["1"] = model[1](outputs["0"])
    outputs["2"] = outputs[":output"] = model[2](outputs["1"])
    loss, arrays = torch.nn.functional.mse_loss(outputs["2"], y), {(0, ":input", "activation"): x}
    for kind, tensors in (("activation", outputs), ("weight", dict(model.named_parameters()))):
        for name, tensor in tensors.items():
            arrays[0, name, kind] = tensor
            [arrays[0, name, f"{kind}_grad"]] = torch.autograd.grad(loss, tensor, retain_graph=True)
    return {key: tensor.detach().numpy() for key, tensor in arrays.items()}, loss.item()


@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_the_ranks_merge_into_one_model(way, runs, reference):
    run, (arrays, loss) = gs.load(runs / way), reference
    assert run.scalars("loss").value.tolist() == pytest.approx([loss])
    assert_statistics_match(run, arrays)
    for (step, name, kind), array in arrays.items():
        np.testing.assert_allclose(run.tensor(name, kind, step), array, rtol=1e-9, err_msg=name)
    neurons = run.neurons("1", "activation")["mean"]
    np.testing.assert_allclose(neurons, arrays[0, "1", "activation"].mean(0), rtol=1e-5)
    assert "replica-drift" not in [finding.code for finding in gs.diagnose(run).findings]


def test_names_that_stages_share_are_left_out_of_the_merged_view(runs):
    with pytest.warns(gs.GradsightWarning, match="several pipeline stages"):
        run = gs.load(runs / "renumbered")
    assert set(run.stats().name) == {":input", "1", ":output", ":target"}
    assert gs.load(run.dir, rank=1).stats("0.weight", "weight")["count"].tolist() == [12]


def test_a_partial_tensor_costs_only_itself(runs, reference):
    run = gs.load(runs / "partial", rank=0)
    assert_statistics_match(run, reference[0])
    assert "term" not in run.names()
