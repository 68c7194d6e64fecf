"""Large float32 tensors, which are summed partly in float32, against NumPy in float64."""

import numpy as np
import pytest

from gradsight._core.tensors import Change, Tensor
from gradsight._stats.histogram import SAMPLE, sample_of
from gradsight._stats.kernels import LARGE
from gradsight._stats.summary import summarize
from tests.stats import twin

pytestmark = pytest.mark.filterwarnings("error")

CASES = {
    "noise": lambda x: x,
    "half zeros": lambda x: np.maximum(x, 0),
    "two values, whose roundings do not cancel": lambda x: np.where(x > -0.7, 0.7, 0.1) - 0.05,
    "constant": lambda x: np.full_like(x, 0.1),
    "zeros": np.zeros_like,
    "many decades": lambda x: x**9,
    "mean far above the spread": lambda x: 100 + x,
    "squares that underflow": lambda x: x * 1e-22,
    "squares that overflow": lambda x: x * 1e19,
    "one faint neuron": lambda x: x * np.where(np.arange(x.shape[1]) == 0, 1e-25, 1),
}


def noise(width):
    return np.random.default_rng(0).normal(size=(5 * LARGE // width + 3, width))


def assert_six_digits(moments, array):
    wide = array.astype(np.float64)
    assert (moments.min, moments.max) == (wide.min(), wide.max())
    assert (moments.size, moments.zeros) == (wide.size, (wide == 0).sum())
    assert moments.mean == pytest.approx(wide.mean(), rel=1e-6, abs=1e-8 * wide.std())
    assert moments.std == pytest.approx((wide - wide.flat[0]).std(), rel=1e-6, abs=0)
    assert moments.norm == pytest.approx(np.linalg.norm(wide), rel=1e-6, abs=0)


@pytest.mark.parametrize("width", [1, 3, 64, 1000, 50_000])
@pytest.mark.parametrize("case", CASES)
def test_every_kind_is_good_to_six_digits(case, width):
    array = CASES[case](noise(width)).astype(np.float32)
    assert_six_digits(summarize(Tensor("t", "weight", array)).moments, array)
    before = array[::-1] / 2
    update = summarize(Tensor("t", "update", Change(before, array)))
    assert_six_digits(update.moments, array - before)
    np.testing.assert_array_equal(update.sample, sample_of((array - before).ravel()))

    summary, wide = summarize(Tensor("t", "activation", array)), array.astype(np.float64)
    assert_six_digits(summary.moments, array)
    rms = np.sqrt((wide**2).mean(axis=0))
    np.testing.assert_allclose(summary.neurons.rms, rms, rtol=1e-6)
    assert (np.abs(summary.neurons.mean - wide.mean(axis=0)) <= 1e-6 * rms).all()
    np.testing.assert_array_equal(summary.neurons.zeros, (array == 0).sum(axis=0))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", ["weight", "update", "activation"])
def test_one_bad_element_is_found_anywhere(bad, kind):
    clean = noise(37).astype(np.float32)
    for place in [*range(0, clean.size, 9973), -1]:
        array = clean.copy()
        array.flat[place] = bad
        values = Change(clean / 2, array) if kind == "update" else array
        moments = summarize(Tensor("t", kind, values)).moments
        assert (moments.nans, moments.infs) == (np.isnan(bad), np.isinf(bad))


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_counting_into_cells_gives_numpys_histogram(case, scale):
    array = CASES[case](noise(64)[: SAMPLE // 64]).astype(np.float32)
    summary = summarize(Tensor("t", "weight", array, scale=scale))
    twin.assert_histogram(summary, array.astype(np.float64) / scale)
