"""Training loops made of moves, and each loop's own account of what it applied, in NumPy."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from hypothesis import strategies as st

WEIGHTS = ["hidden.weight", "hidden.bias", "out.weight", "out.bias"]  # as torch lays them out
RATE, SCALE = 0.1, 1024.0


@dataclass(frozen=True)
class Accumulate:
    """A micro-batch. Its gradient may be measured on the same forward pass too."""

    seed: int
    is_checkpointed: bool
    measured: str | None  # "before" or "after" its own backward pass


@dataclass(frozen=True)
class Measure:
    seed: int
    last_layer_only: bool


@dataclass(frozen=True)
class Discard:
    """Throws away all that the step has accumulated so far."""

    how: str


@dataclass(frozen=True)
class Clip:
    how: str
    limit: float


@dataclass(frozen=True)
class Evaluate:
    seed: int


@dataclass(frozen=True)
class Step:
    moves: tuple
    optimizer: int
    is_skipped: bool  # the loop drops it before the update
    zeroing: str


@dataclass(frozen=True)
class Loop:
    steps: tuple[Step, ...]
    has_two_optimizers: bool  # one for each layer
    is_scaled: bool
    every: int
    resumes_at: int | None  # the place of the step before which the job restarts

    def trained(self, step):
        """The places of the step's weights."""
        return [[0, 1], [2, 3]][step.optimizer] if self.has_two_optimizers else [0, 1, 2, 3]

    def optimizer(self, step):
        return ["SGD", "Second"][step.optimizer * self.has_two_optimizers]


_seeds = st.integers(0, 10**6)
_zeroings = st.sampled_from(["none", "in place", "data"])
_accumulations = st.builds(
    Accumulate,
    _seeds,
    st.sampled_from([False, False, False, True]),
    st.sampled_from([None, None, "before", "after"]),
)
_clips = st.builds(Clip, st.sampled_from(["norm", "value", "hand"]), st.sampled_from([0.05, 1e9]))
_others = st.builds(Measure, _seeds, st.booleans()) | st.builds(Evaluate, _seeds)


@st.composite
def _steps(draw):
    opening = st.lists(
        _accumulations | _others | _clips | st.builds(Discard, _zeroings), max_size=4
    )
    closing = st.lists(_others | _clips, max_size=2)
    moves = [*draw(opening), draw(_accumulations), *draw(closing)]
    is_skipped = draw(st.sampled_from([False, False, False, True]))
    return Step(tuple(moves), draw(st.integers(0, 1)), is_skipped, draw(_zeroings))


@st.composite
def loops(draw):
    steps = [
        *draw(st.lists(_steps(), max_size=3)),
        draw(_steps().filter(lambda x: not x.is_skipped)),
    ]
    # Equal batches would have equal gradients, of which any may be said to have been applied.
    places = count()

    def distinct(move):
        return replace(move, seed=32 * move.seed + next(places)) if hasattr(move, "seed") else move

    steps = [replace(step, moves=tuple(map(distinct, step.moves))) for step in steps]
    is_double = draw(st.booleans())
    taken = [place for place, step in enumerate(steps) if not step.is_skipped]
    resumes_at = None if is_double else draw(st.sampled_from([None, *taken[1:]]))
    return Loop(tuple(steps), is_double, draw(st.booleans()), draw(st.integers(1, 2)), resumes_at)


def initial_weights():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32") for shape in [(20, 4), 20, (3, 20), 3]]


def batch(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(2 + seed % 3, width)).astype("float32") for width in (4, 3)]


def counted(step):
    """The moves since the last discard."""
    discards = [place for place, move in enumerate(step.moves) if isinstance(move, Discard)]
    return step.moves[discards[-1] + 1 :] if discards else step.moves


def account(step, weights):
    """Each applied micro-batch's loss, the hidden layer's tensors, and the summed gradients."""
    losses, hidden, gradients = [], [], []
    w, b, v, c = (np.asarray(each, float) for each in weights)
    for move in counted(step):
        if isinstance(move, Accumulate):
            x, y = batch(move.seed)
            z = x @ w.T + b
            error = np.tanh(z) @ v.T + c - y
            at_out = 2 * error / error.size
            at_z = at_out @ v * (1 - np.tanh(z) ** 2)
            losses.append(np.mean(error**2))
            hidden.append((z, at_z))
            gradients.append([at_z.T @ x, at_z.sum(0), at_out.T @ np.tanh(z), at_out.sum(0)])
    activation, activation_grad = map(np.concatenate, zip(*hidden, strict=True))
    return losses, activation, activation_grad, list(map(sum, zip(*gradients, strict=True)))
