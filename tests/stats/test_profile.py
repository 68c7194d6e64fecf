"""`Run.timesteps` against a loop over every example and time."""

import math
from collections import defaultdict

import numpy as np
import pytest

import gradsight as gs
from gradsight._core.tensors import Tensor
from tests.synthetic import Recording


def twin(tensors):
    values = defaultdict(list)
    for tensor in tensors:
        for example, time in np.ndindex(tensor.values.shape[:2]):
            if tensor.mask is None or tensor.mask[example, time]:
                values[time] += [float(x) / tensor.scale for x in tensor.values[example, time].flat]
    return {
        time: math.nan if any(map(math.isnan, found)) else math.hypot(*found)
        for time, found in sorted(values.items())
    }


def assert_equals_twin(dir, tensors):
    with Recording(dir) as recording:
        recording.step({(part, "state_grad"): tensor for part, tensor in enumerate(tensors)})
    found, expected = gs.load(dir).timesteps("rnn"), twin(tensors)
    assert found["time"].tolist() == list(expected)
    np.testing.assert_allclose(found["norm"], list(expected.values()), rtol=1e-12)


@pytest.mark.parametrize("units", [(3,), (2, 2)])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float16", 1e-3), ("float32", 1e-30), ("float32", 1e30), ("float64", 1e-200)],
)
def test_masked_scaled_micro_batches_of_different_lengths(tmp_path, dtype, size, units):
    random, tensors = np.random.default_rng(0), []
    for length, scale, masked in [(7, 1024, True), (2, 1, False), (9, 8, True)]:
        values = random.normal(0, size, (4, length, *units)).astype(dtype)
        mask = None
        if masked:
            mask = random.random((4, length)) < 0.7
            mask[:, 3] = False
            values[~mask] = np.nan
        tensors.append(Tensor("rnn", "state_grad", values, scale=scale, mask=mask))
    assert_equals_twin(tmp_path, tensors)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("parts", [1, 2])
def test_nan_and_inf_stay_at_their_times(tmp_path, dtype, parts):
    values = np.ones((2, 6, 40), dtype)
    values[0, [1, 3], 5], values[1, [2, 3], 7], values[:, 4] = np.nan, -np.inf, 0
    assert_equals_twin(tmp_path, [Tensor("rnn", "state_grad", x) for x in np.split(values, parts)])


def test_a_batch_of_padding_has_no_times(tmp_path):
    padding = Tensor("rnn", "state_grad", np.ones((2, 3, 1), "f"), mask=np.zeros((2, 3), bool))
    assert_equals_twin(tmp_path, [padding])
