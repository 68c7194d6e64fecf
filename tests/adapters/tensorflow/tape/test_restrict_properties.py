"""`restrict` under every Keras optimizer. NumPy says what an index chooses."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gradsight as gs

SHAPE = (4, 3, 2)
WRAPPERS = {"LossScaleOptimizer", "MultiOptimizer"}
BUILT_IN = sorted(
    name
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and cls is not keras.Optimizer
)
NOT_ELEMENTWISE = {"Adafactor", "Lamb", "Muon"}


class OwnMomentum(keras.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.speeds = {self._var_key(v): self.add_variable_from_reference(v) for v in variables}
        self.extras = [{"total": self.add_variable_from_reference(v)} for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        speed = self.speeds[self._var_key(variable)]
        self.assign(speed, 0.9 * speed + tf.convert_to_tensor(gradient))
        self.assign_add(self.extras[self._get_variable_index(variable)]["total"], speed)
        self.assign_sub(variable, learning_rate * speed)


def make(name, options):
    options = {"learning_rate": 0.1, **options}
    if name in WRAPPERS:
        inner = keras.optimizers.Adam(**options, amsgrad=True)
        return getattr(keras.optimizers, name)(inner if "Scale" in name else lambda _: inner)
    if name in ("SGD", "RMSprop"):
        options["momentum"] = 0.9
    return getattr(keras.optimizers, name, OwnMomentum)(**options)


def positions(size, count=None):
    lists = st.lists(st.integers(-size, size - 1), min_size=count or 0, max_size=count or 5)
    return lists.map(lambda values: np.array(values, "int64"))


def masks(*shape):
    return st.integers(0, 99).map(lambda seed: np.random.default_rng(seed).random(shape) < 0.5)


ALL = st.just(slice(None))
INDICES = st.one_of(
    st.tuples(positions(4)),
    st.just("touched"),
    st.tuples(ALL, positions(3)),
    st.tuples(st.just(...), positions(2)),
    st.tuples(st.slices(4), st.slices(3)),
    st.tuples(st.integers(-4, 3), st.integers(-3, 2), st.integers(-2, 1)),
    st.builds(np.ix_, positions(4), positions(3)),
    st.tuples(positions(4, 3), st.slices(3), positions(2, 3)),
    st.tuples(masks(4) | masks(4, 3) | masks(*SHAPE)),
    st.tuples(st.slices(4), masks(3, 2)),
)
OPTIONS = st.builds(
    lambda *parts: {key: value for part in parts for key, value in part.items()},
    st.sampled_from([{"weight_decay": 0.1}, {}]),
    st.sampled_from([{"use_ema": True, "ema_overwrite_frequency": 2}, {"use_ema": True}, {}]),
    st.sampled_from([{"global_clipnorm": 0.5}, {"clipnorm": 0.5}, {"clipvalue": 0.5}, {}]),
    st.sampled_from([{"gradient_accumulation_steps": 2}, {}]),
)
CASES = {
    "indices": st.tuples(INDICES, INDICES),
    "options": OPTIONS,
    "holder": st.sampled_from([np.asarray, tf.constant, tf.Variable]),
    "is_sparse": st.booleans(),
    "kind": st.sampled_from([keras.Variable, tf.Variable]),
}


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])


def variable_of(kind, values):
    def constraint(w):
        return tf.where(w > 0.8, 0.8, w * 1.0)

    if kind is tf.Variable:
        return tf.Variable(values, constraint=constraint)
    variable = keras.Variable(values)
    variable.constraint = lambda w: constraint(tf.convert_to_tensor(w))
    return variable


def held(index, holder):
    if isinstance(index, str):
        return index
    return tuple(holder(item) if isinstance(item, np.ndarray) else item for item in index)


def prove(name, indices, options, holder, is_sparse, kind, wrap=lambda step: step):
    rng = np.random.default_rng(0)

    def noise(shape=SHAPE):
        return rng.normal(size=shape).astype("float32")

    variables = [variable_of(kind, noise()) for _ in indices]
    optimizer = make(name, options)
    scale = 2.0**15 if name == "LossScaleOptimizer" else 1.0
    optimizer.apply([tf.constant(scale * noise()) for _ in variables], variables)
    for variable in variables:  # away from its average, and beyond its constraint
        variable.assign(noise())

    rows, slices = [2, 0, 2], scale * noise((3, *SHAPE[1:]))
    dense = np.zeros(SHAPE, "float32")
    np.add.at(dense, rows, slices)
    chosen = [np.zeros(SHAPE, bool) for _ in indices]
    for mask, index in zip(chosen, indices, strict=True):
        mask[rows if isinstance(index, str) else index] = True

    if "gradient_accumulation_steps" in options:  # finish that step, and begin another
        optimizer.apply([tf.constant(scale * noise()) for _ in variables], variables)
        begun = [dense if isinstance(index, str) else scale * noise() for index in indices]
        optimizer.apply(list(map(tf.constant, begun)), variables)

    everything = [*variables, *optimizer.variables]
    before = [each.numpy() for each in everything]
    parts = [(v, held(index, holder)) for v, index in zip(variables, indices, strict=True)]

    @wrap
    def step():
        sparse = tf.IndexedSlices(tf.constant(slices), tf.constant(rows), tf.constant(SHAPE))
        with gs.restrict(optimizer, *parts):
            optimizer.apply([sparse if is_sparse else tf.constant(dense)] * 2, variables)

    step()
    step()

    # The same optimizer on variables made of just the chosen elements says whose state is whose.
    small = [variable_of(kind, before[i][mask]) for i, mask in enumerate(chosen)]
    owners = owners_of(name, options, kind)
    for each, old, owner in zip(everything, before, owners, strict=True):
        if owner is not None and old.shape == SHAPE:
            assert each.numpy()[~chosen[owner]].tobytes() == old[~chosen[owner]].tobytes()
        assert np.isfinite(each.numpy()).all()
    if name in NOT_ELEMENTWISE:
        return
    reference = make(name, options)
    reference.build(small)
    theirs = [*small, *reference.variables]
    for each, old, owner in zip(theirs, before, owners, strict=True):
        each.assign(old if owner is None else old[chosen[owner]])
    for _ in range(2):
        reference.apply([tf.constant(dense[mask]) for mask in chosen], small)
    for ours, expected, owner in zip(everything, theirs, owners, strict=True):
        got = ours.numpy() if owner is None else ours.numpy()[chosen[owner]]
        np.testing.assert_allclose(got, expected.numpy(), rtol=1e-4, atol=1e-6)


def owners_of(name, options, kind):
    """For the two variables and each of the optimizer's, whose shape it has, if anyone's."""
    shapes = [(5, 6, 7), (8, 9, 10)]
    probes = [kind(np.zeros(shape, "float32")) for shape in shapes]
    optimizer = make(name, options)
    optimizer.build(probes)
    found = [tuple(each.shape) for each in [*probes, *optimizer.variables]]
    return [shapes.index(shape) if shape in shapes else None for shape in found]


@pytest.mark.parametrize("name", [*BUILT_IN, "OwnMomentum"])
@quick(3)
@given(**CASES)
def test_the_chosen_move_as_if_alone_and_the_rest_keep_every_bit(name, **case):
    if name == "Muon":  # which asks for a path
        case["kind"] = keras.Variable
    prove(name, **case)


@quick(25)
@given(**CASES)
def test_every_kind_of_index(**case):
    prove("SGD", **case)


@pytest.mark.parametrize("jit_compile", [False, True])
@quick(5)
@given(name=st.sampled_from(["SGD", "OwnMomentum", "ScheduleFreeAdamW"]), **CASES)
def test_the_same_holds_when_compiled(jit_compile, name, **case):
    prove(name, **case, wrap=tf.function(jit_compile=jit_compile, autograph=False))
