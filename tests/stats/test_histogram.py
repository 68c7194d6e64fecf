import numpy as np
import pytest

from gradsight._core.tensors import Tensor
from gradsight._stats.histogram import MOST_BINS, SAMPLE
from gradsight._stats.summary import summarize
from tests.stats import twin

pytestmark = pytest.mark.filterwarnings("error")
LARGEST = np.finfo(np.float64).max


def summary_of(values):
    return summarize(Tensor("t", "weight", np.asarray(values)))


def uniform(low, high, size):
    return np.random.default_rng(0).uniform(low, high, size)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(np.linspace(1, 2, 1000), id="the maximum starts a bin"),
        pytest.param(np.linspace(-2, -1, 1000), id="the same below zero"),
        pytest.param(np.linspace(-1, 0, 1000), id="the maximum is zero"),
        pytest.param([-0.0, 0.0, -5e-324, 5e-324], id="around zero"),
        pytest.param([-LARGEST, LARGEST], id="the ends of float64"),
        pytest.param(np.outer([-1, 1], 10 ** uniform(-320, 308, 2000)), id="all of float64"),
        pytest.param(uniform(-1, 1, SAMPLE), id="the largest that is not sampled"),
    ],
)
def test_counts_are_numpys_on_the_same_edges(values):
    summary = summary_of(values)
    twin.assert_histogram(summary, values)
    assert len(summary.histogram.counts) <= MOST_BINS


@pytest.mark.parametrize("size", [2000, 200_000])
def test_a_gradient_that_spans_ten_decades_is_resolved(size):
    values = np.outer([-1, 1], 10 ** uniform(-10, 0, size)).astype(np.float32)
    edges, counts = twin.bins(summary_of(values))
    for decade in range(-10, 0):
        assert ((10.0**decade <= edges) & (edges < 10.0 ** (decade + 1))).sum() >= 3
    assert counts.max() < 0.03 * values.size


@pytest.mark.parametrize("size", [2000, 200_000])
def test_a_weight_within_a_hundredth_of_one_is_resolved(size):
    edges, counts = twin.bins(summary_of(uniform(0.99, 1.01, size).astype(np.float32)))
    assert np.diff(edges).max() < 0.02 / 32
    assert counts.max() < 0.05 * size


def test_a_sampled_histogram_keeps_the_total_the_extremes_and_the_shape():
    values = np.random.default_rng(0).normal(size=(4096, 64))
    values[:, 0] += 50  # a stride of whole rows would see only this column, or never
    values[1, 1:4] = 1e6, np.nan, -np.inf
    finite = values[np.isfinite(values)]
    edges, counts = twin.bins(summary_of(values))
    assert (counts.sum(), edges[0], edges[-1]) == (finite.size, finite.min(), 1e6)
    assert counts[-1] == 1
    error = np.cumsum(counts - np.histogram(finite, edges)[0]) / finite.size
    assert np.abs(error).max() < 2 / np.sqrt(SAMPLE)
    assert counts[edges[:-1] > 20].sum() / finite.size == pytest.approx(1 / 64, rel=0.5)


@pytest.mark.parametrize("finite", [1, 2, 3, 50])
def test_a_large_tensor_that_is_nearly_all_nan(finite):
    values = np.full(100 * SAMPLE, np.nan)
    values[:finite] = np.arange(finite)
    twin.assert_histogram(summary_of(values), values)


def test_histograms_of_different_coarseness_add_exactly():
    narrow, wide = uniform(0.99, 1.01, 500), 10 ** uniform(-10, 3, 500)
    pooled = summary_of(narrow).pooled(summary_of(wide))
    twin.assert_histogram(pooled, np.concatenate([narrow, wide]))


def test_sampling_draws_nothing_from_numpys_global_generator():
    np.random.seed(0)
    expected = np.random.random()
    np.random.seed(0)
    summary_of(np.arange(3.0 * SAMPLE + 1))
    assert np.random.random() == expected
