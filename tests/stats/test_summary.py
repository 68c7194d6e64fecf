import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradsight._core.tensors import Change, Sparse, Tensor
from gradsight._stats.summary import summarize
from tests.stats import twin
from tests.stats.twin import quick, tensors

pytestmark = pytest.mark.filterwarnings("error")  # NumPy's own would reach the user's terminal
kinds = st.sampled_from(["weight", "activation"])


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


@quick
@given(tensors(), kinds)
def test_any_tensor_agrees_with_the_twin(array, kind):
    summary = summarize(Tensor("t", kind, array))
    assert (summary.neurons is not None) == (kind == "activation" and array.ndim > 0)
    twin.assert_summary(summary, array)


@quick
@given(tensors(st.tuples(*[st.integers(0, 3)] * 4)), st.integers(-4, 3))
def test_neurons_lie_along_the_feature_axis(array, axis):
    twin.assert_summary(summarize(Tensor("t", "activation", array, axis)), array, axis)


CASES = {
    "float16 whose squares overflow it": (noise(50, 3) * 1e4).astype(np.float16),
    "bfloat16": (noise(50, 3) * 1e20).astype(ml_dtypes.bfloat16),
    "near 1e-30": (noise(50, 3) * 1e-30).astype(np.float32),
    "near 1e30": (noise(50, 3) * 1e30).astype(np.float32),
    "near 1e-300": noise(50, 3) * 1e-300,
    "near 1e300": noise(50, 3) * 1e300,
    "subnormal": np.array([[5e-324, 0.0], [1e-323, 0.0]]),
    "neurons 1e200 apart": noise(50, 3) * [1e-200, 1, 1e100],
    "mean far above the spread, float32": (1e4 + noise(50, 3) * 1e-2).astype(np.float32),
    "mean far above the spread, float64": 1e9 + noise(50, 3),
    "constant": np.full((7, 3), 0.1),
    "scalar": np.array(-2.5, np.float32),
    "empty batch": np.zeros((0, 3), np.float32),
    "no neurons": np.zeros((3, 0), np.float32),
    "only NaN": np.full((2, 3), np.nan, np.float32),
    "NaN among zeros": np.array([[0, np.nan], [0, 0]], np.float32),
    "both infinities": np.array([[np.inf, 1], [-np.inf, 2]], np.float32),
    "transposed": noise(5, 3).T,
    "strided": noise(8, 6)[::2, ::3],
    "integers": np.arange(12).reshape(4, 3),
}


@pytest.mark.parametrize("kind", ["weight", "activation"])
@pytest.mark.parametrize("case", CASES)
def test_hard_tensors(case, kind):
    twin.assert_summary(summarize(Tensor("t", kind, CASES[case])), CASES[case])


def test_a_constant_has_no_spread_even_beside_a_nan():
    moments = summarize(Tensor("t", "weight", np.array([0.1, 0.1, 0.1, np.nan]))).moments
    assert (moments.mean, moments.std) == (0.1, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("kind", "axis"), [("weight", -1), ("activation", -1), ("activation", 1)])
def test_one_bad_element_is_found_in_every_vector_lane(bad, kind, axis):
    for place in range(2 * 3 * 37):
        array = np.ones((2, 3, 37), np.float32)
        array.flat[place] = bad
        moments = summarize(Tensor("t", kind, array, axis)).moments
        assert (moments.nans, moments.infs, moments.max) == (np.isnan(bad), np.isinf(bad), 1)


def test_the_frameworks_memory_is_left_as_it_was():
    array = np.array([[3.0, np.nan], [1.0, 2.0]])
    summarize(Tensor("t", "activation", array, scale=2))
    np.testing.assert_array_equal(array, [[3, np.nan], [1, 2]])
    assert array.flags.writeable


@quick
@given(tensors(dtypes=[np.float16, np.float32]), st.sampled_from([0.5, 3.0, 32768.0]), kinds)
def test_the_loss_scale_is_divided_out(array, scale, kind):
    summary = summarize(Tensor("t", kind, array, scale=scale))
    twin.assert_summary(summary, array.astype(np.float64) / scale)


@quick
@given(st.lists(tensors(st.tuples(st.integers(0, 4), st.just(2))), min_size=2, max_size=3))
def test_pooled_batches_are_one_batch(batches):
    pooled, *rest = (summarize(Tensor("t", "activation", batch)) for batch in batches)
    for summary in rest:
        pooled = pooled.pooled(summary)
    assert pooled.neurons is not None
    twin.assert_summary(pooled, np.concatenate(batches))


def test_ragged_rows_pool_without_neurons():
    rows = [noise(3), noise(5), noise(3)]
    first, second, third = (summarize(Tensor("t", "activation", row)) for row in rows)
    pooled = first.pooled(second).pooled(third)
    assert pooled.neurons is None
    twin.assert_summary(pooled, np.concatenate(rows))


@quick
@given(st.data(), st.integers(0, 6), st.integers(1, 2), kinds, st.sampled_from([1.0, 8.0]))
def test_a_sparse_tensor_is_its_dense_twin_with_repeats_summed(data, count, leading, kind, scale):
    shape = (4, 3)
    places = st.lists(st.integers(0, 2), min_size=count * leading, max_size=count * leading)
    positions = np.array(data.draw(places), np.int64).reshape(count, leading)
    values = data.draw(tensors(st.just((count, *shape[leading:]))))
    whole = np.zeros(shape)
    with np.errstate(invalid="ignore"):
        for position, value in zip(positions, values, strict=True):
            whole[tuple(position)] += value
    sparse = Sparse.summed(positions, values, shape)
    twin.assert_summary(summarize(Tensor("t", kind, sparse, scale=scale)), whole / scale)


def test_a_sparse_gradient_is_never_made_dense():
    sparse = Sparse.summed(np.array([[7], [7]]), np.ones((2, 4), np.float32), (10**12, 4))
    summary = summarize(Tensor("t", "weight_grad", sparse))
    assert (summary.moments.norm, summary.moments.zeros) == (4, 4 * 10**12 - 4)
    assert twin.bins(summary)[1].sum() == 4 * 10**12


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_an_update_is_the_difference_of_the_weights(dtype):
    before = (4 + noise(30, 3) / 4).astype(dtype)
    after = (before.astype(np.float64) + noise(3, 30).T / 16).astype(dtype)
    summary = summarize(Tensor("t", "update", Change(before, after)))
    twin.assert_summary(summary, after.astype(np.float64) - before.astype(np.float64))
