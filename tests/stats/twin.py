"""The slow, obvious twin of the statistics, in exact fractions, and the tensors to try it on."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


@st.composite
def tensors(draw, shape=shapes, dtypes=(np.float16, np.float32, np.float64)):
    """Any floats, NaN and Inf among them in half the cases. Norms stay in float64's range."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    largest = min(float(np.finfo(dtype).max), 1e300)
    numbers = st.floats(-largest, largest, width=8 * dtype.itemsize)
    if draw(st.booleans()):
        numbers |= st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -0.0])
    return draw(arrays.arrays(dtype, shape, elements=numbers))


def _root(fraction):
    return float((Decimal(fraction.numerator) / fraction.denominator).sqrt())


def moments(array):
    values = np.asarray(array).astype(np.float64).ravel().tolist()
    finite = [Fraction(value) for value in values if math.isfinite(value)]
    mean = sum(finite) / len(finite) if finite else math.nan
    return {
        "size": len(values),
        "mean": float(mean),
        "std": _root(sum((x - mean) ** 2 for x in finite) / len(finite)) if finite else math.nan,
        "min": float(min(finite, default=math.nan)),
        "max": float(max(finite, default=math.nan)),
        "norm": _root(sum((x * x for x in finite), Fraction(0))),
        "zeros": values.count(0),
        "nans": sum(map(math.isnan, values)),
        "infs": sum(map(math.isinf, values)),
    }


def _near(value, scale):
    """To nine digits, or to float64's rounding of numbers as large as `scale`."""
    return pytest.approx(value, rel=1e-9, abs=np.nan_to_num(scale) * 1e-15 + 1e-322, nan_ok=True)


def assert_moments(found, array):
    expected = moments(array)
    largest = max(-expected["min"], expected["max"])
    for name, value in expected.items():
        if name in ("mean", "std", "norm"):
            assert getattr(found, name) == _near(value, largest), name
        else:
            assert np.array_equal(getattr(found, name), value, equal_nan=True), name


def assert_neurons(found, array, axis=-1):
    assert len(found.mean) == array.shape[axis]
    for neuron, part in enumerate(np.moveaxis(array, axis, 0)):
        expected = moments(part)
        finite = expected["size"] - expected["nans"] - expected["infs"]
        largest = max(-expected["min"], expected["max"])
        rms = expected["norm"] / math.sqrt(finite) if finite else math.nan
        assert found.mean[neuron] == _near(expected["mean"], largest)
        assert found.rms[neuron] == _near(rms, largest)
        assert (found.zeros[neuron], found.finite[neuron]) == (expected["zeros"], finite)


def bins(summary):
    return summary.histogram.with_edges(summary.moments.min, summary.moments.max)


def assert_histogram(summary, array):
    values = np.asarray(array).astype(np.float64)
    values = values[np.isfinite(values)]
    edges, counts = bins(summary)
    if values.size:
        assert (edges[0], edges[-1]) == (values.min(), values.max())
        assert counts.tolist() == np.histogram(values, edges)[0].tolist()
    assert counts.sum() == values.size


def assert_summary(summary, array, axis=-1):
    assert_moments(summary.moments, array)
    assert_histogram(summary, array)
    if summary.neurons is not None:
        assert_neurons(summary.neurons, array, axis)
