"""The rest keeps every bit, and the chosen elements move as a variable made of just them."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gradsight as gs
from tests.adapters.tensorflow.session.optimizers import OPTIMIZERS
from tests.adapters.tensorflow.session.support import dialect_graph, v1

SHAPE = (4, 3, 2)
FORMS = ["numpy", "any size", "any rank", "computed"]
both_dialects = pytest.mark.parametrize("dialect", ["resource", "ref"])


def positions(axis, size=None):
    sizes = st.integers(0, 5) if size is None else size
    return hnp.arrays(int, sizes, elements=st.integers(-SHAPE[axis], SHAPE[axis] - 1))


INDICES = st.one_of(
    st.integers(0, 2).flatmap(lambda a: st.tuples(*[st.just(np.s_[:])] * a, positions(a))),
    st.tuples(*(positions(axis, 3) for axis in range(3))),
    st.tuples(positions(0, 2), st.slices(3), positions(2, 2)),
    st.integers(1, 3).flatmap(lambda rank: st.tuples(hnp.arrays(bool, SHAPE[:rank]))),
    hnp.basic_indices(SHAPE, allow_newaxis=True),
    st.just("touched"),
)
CASES = st.tuples(INDICES, st.sampled_from(FORMS), st.booleans())


def given_as(form, item, feed):
    if form == "numpy" or not isinstance(item, np.ndarray):
        return item
    shape = None if form == "any rank" else [None] * item.ndim
    placeholder = v1.placeholder(tf.as_dtype(item.dtype), shape)
    feed[placeholder] = item
    if form != "computed":
        return placeholder
    return ~~placeholder if item.dtype == bool else tf.cast(placeholder, tf.int32)


class Twins:
    """A variable with its index and gradient, and a flat variable of the chosen elements."""

    def __init__(self, number, index, form, is_sparse, feed):
        random, rows = np.random.default_rng(number), [2, 0, 2]
        slices, dense = np.float32(random.normal(size=(3, *SHAPE[1:]))), np.zeros(SHAPE, "float32")
        np.add.at(dense, rows, slices)
        self.chosen = np.zeros(SHAPE, bool)
        self.chosen[rows if isinstance(index, str) else index] = True
        is_tuple = isinstance(index, tuple)
        self.index = tuple(given_as(form, item, feed) for item in index) if is_tuple else index
        self.gradient = tf.constant(dense)
        if is_sparse and not self.chosen.all():  # unrestricted, TensorFlow refuses a constraint
            self.gradient = tf.IndexedSlices(*map(tf.constant, (slices, rows, SHAPE)))
        self.warming = tf.constant(np.float32(random.normal(size=SHAPE)))
        self.flat_gradient = tf.constant(dense[self.chosen])
        values, constraint = np.float32(random.normal(size=SHAPE)), lambda w: 0.9 * w
        self.whole = v1.Variable(values, name=f"whole{number}", constraint=constraint)
        self.flat = v1.Variable(values[self.chosen], name=f"flat{number}", constraint=constraint)


def state_of(variable):
    own = (v for v in v1.global_variables() if v.op.name.split("/")[0] == variable.op.name)
    return [v for v in own if v.shape == variable.shape]


def assert_restricts(dialect, name, cases):
    with dialect_graph(dialect), v1.Session() as sess:
        feed, optimizer, reference = {}, OPTIMIZERS[name](), OPTIMIZERS[name]()
        twins = [Twins(number, *case, feed) for number, case in enumerate(cases)]
        with gs.restrict(optimizer, *[(t.whole, t.index) for t in twins]):
            train = optimizer.apply_gradients([(t.gradient, t.whole) for t in twins])
        warm = optimizer.apply_gradients([(t.warming, t.whole) for t in twins])
        expect = reference.apply_gradients([(t.flat_gradient, t.flat) for t in twins])
        wholes, flats = [state_of(t.whole) for t in twins], [state_of(t.flat) for t in twins]
        states = [
            (twin.chosen, *pair)
            for twin, *own in zip(twins, wholes, flats, strict=True)
            for pair in zip(*own, strict=True)
        ]
        masks, wholes, flats = zip(*states, strict=True)
        sess.run(v1.global_variables_initializer())
        sess.run([warm, expect])
        before = [value.copy() for value in sess.run(wholes)]
        starts = {
            flat.initializer.inputs[1]: value[mask]
            for flat, value, mask in zip(flats, before, masks, strict=True)
        }
        sess.run([flat.initializer for flat in flats], starts)
        for _ in range(3):
            sess.run([train, expect], feed)
        for mask, old, new, wanted in zip(masks, before, *sess.run([wholes, flats]), strict=True):
            assert new[~mask].tobytes() == old[~mask].tobytes()
            np.testing.assert_allclose(new[mask], wanted, rtol=1e-5, atol=1e-6)


@both_dialects
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(dialect, name):
    cases = [
        ((np.array([-1, 2, 3]),), "any size", True),
        ((np.arange(24).reshape(SHAPE) % 5 < 2,), "numpy", False),
        ((np.s_[:], np.array([], int)), "any size", False),
    ]
    assert_restricts(dialect, name, cases)


@both_dialects
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.sampled_from(list(OPTIMIZERS)), st.lists(CASES, min_size=3, max_size=3))
@example("Adam", [((np.array([True, False, True, False]),), "any rank", False)])
def test_any_indices(dialect, name, cases):
    assert_restricts(dialect, name, cases)
