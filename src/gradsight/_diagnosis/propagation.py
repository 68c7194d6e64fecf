"""Gradients that grow or fade on their way back, through layers or through time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsight._core.findings import Finding, Severity
from gradsight._core.tensors import Array
from gradsight._diagnosis.history import History
from gradsight._diagnosis.motion import grid, layers, over, stride, typical
from gradsight._diagnosis.progress import progress
from gradsight._stats.profile import Profile
from gradsight._stats.reach import FALL, Reach, reach

# A sound initialisation keeps the gradient's norm within about tenfold from end to end.
_GROWN, _FADED = 30, 200
# Depth compounds. If one layer makes this share of the change, it is a gate, a normalisation or a
# head that starts near zero.
_ONE_LAYER = 0.75
_HUGE_OUTPUT = 30  # no sound initialisation gives outputs of this size from scaled inputs
_GROWN_IN_TIME = 100  # a loss at every time step alone gives up to the sequence's length
_SHORTEST_SEQUENCE = 16
_CALM = 0.05  # an update's share of its weights, below which the rate did not start the trouble
_OPENING = 8


class _Slope(NamedTuple):
    """The gradient's norm from the last layer back to the first."""

    names: list[str]
    norms: Array

    @property
    def factor(self) -> float:
        """1 unless the change builds up over several layers."""
        hops = np.diff(np.log(self.norms))
        if len(hops) < 2 or (hops / hops.sum()).max() > _ONE_LAYER:
            return 1.0
        return float(self.norms[-1] / self.norms[0])

    def __str__(self) -> str:
        change = np.log10(self.norms / self.norms[0]) * np.sign(np.log(self.factor))
        return (
            f"Its norm is {self.norms[0]:.2g} at {self.names[0]!r} and {self.norms[-1]:.2g} at "
            f"{self.names[-1]!r}, and is tenfold off by {self.names[(change >= 1).argmax()]!r}."
        )


def exploding(history: History) -> Iterator[Finding]:
    """Only what large updates did not bring about: that is the rate's fault."""
    if not _has_gradients(history, "exploding-gradients"):
        return
    went, slope, first = progress(history), _slope(history, slice(1)), int(history.steps[0])
    clip = history.by_framework(
        "give the optimizer global_clipnorm=1.0",
        torch="call torch.nn.utils.clip_grad_norm_(parameters, 1.0) before each step",
        graph="pass the gradients through tf.clip_by_global_norm",
    )
    steps, sizes = stride(history, np.nanmedian)
    is_calm = typical(sizes[:_OPENING]) < _CALM
    suspects = history.steps[:1]
    if is_calm and len(steps):
        norms = over(np.nanmax, grid(history, history.names("state_grad"), "state_grad", "norm"))
        suspects = np.union1d(suspects, history.steps[np.argsort(-norms)[:3]])
    for name, reaches in _reaches(history, suspects).items():
        for step, found, length in reaches:
            if (growth := found.growth or 0) > max(_GROWN_IN_TIME, 2 * length):
                # From a wild start the loss falls a long way, and still is no good.
                is_harmless = went.trains_well and went.last < (went.guess or np.inf) / 2
                yield Finding(
                    "exploding-gradients",
                    "note" if is_harmless else went.severity,
                    name,
                    f"The gradient grows {growth:.3g}-fold on its way back through time in "
                    f"{name!r}, and peaks at time {found.start}. {went}",
                    "Initialise the recurrent weights as an orthogonal matrix, use an LSTM or a "
                    f"GRU with tanh, and {clip}.",
                    step,
                )
                return
    if slope.factor > _GROWN:
        output = grid(history, slope.names[:2], "activation", "rms")[:, 0].max()
        is_huge = output > _HUGE_OUTPUT
        yield Finding(
            "exploding-gradients",
            went.severity if is_huge else went.symptom_severity,
            slope.names[-1],
            f"Before any update, the gradient grows {slope.factor:.3g}-fold on its way back "
            f"through {len(slope.names)} layers. {slope}"
            + f" The last layers' outputs are of size {output:.2g}." * bool(is_huge)
            + f" {went}",
            f"Start from smaller weights, {_initialiser(history)}, or add normalisation layers. "
            f"Also {clip}.",
            first,
        )


def vanishing_in_depth(history: History) -> Iterator[Finding]:
    if not _has_gradients(history, "vanishing-gradients"):
        return
    went, slope = progress(history), _slope(history, slice(_OPENING))
    if slope.factor < 1 / _FADED:
        # Adam, which rescales each weight's gradient, often grows out of a faint start.
        lasts = _slope(history, slice(-_OPENING, None)).factor < 1 / _GROWN
        yield Finding(
            "vanishing-gradients",
            went.symptom_severity if lasts or went.has_failed else "note",
            slope.names[-1],
            f"The gradient shrinks {1 / slope.factor:.3g}-fold on its way back through "
            f"{len(slope.names)} layers. {slope} {went}",
            f"Use ReLU or GELU in place of sigmoids, initialise {_initialiser(history)}, or add "
            "normalisation layers or skip connections.",
            int(history.steps[0]),
        )


def vanishing_in_time(history: History) -> Iterator[Finding]:
    """Forgetting is no fault where the task needs no memory, so the loss must stick too."""
    went = progress(history)
    if went.trains_well or went.began_trained or went.outcome in ("unknown", "diverged"):
        return
    steps = np.union1d(history.steps[:2], history.steps[len(history.steps) // 2 :: 8])
    for name, reaches in _reaches(history, steps).items():
        short = [
            (step, found.steps, length)
            for step, found, length in reaches
            if found.outcome in ("falls", "stops") and not found.returns
            if length >= _SHORTEST_SEQUENCE and (found.steps or 0) < length * 3 / 4
        ]
        if len(short) > len(reaches) / 2:
            severity: Severity = "error" if went.has_failed else "note"
            yield Finding(
                "vanishing-gradients",
                severity,
                name,
                f"In {name!r} the gradient falls {FALL}-fold within {short[-1][1]} of "
                f"{short[-1][2]} time steps, so what came earlier teaches it nothing. {went}",
                "Use an LSTM or a GRU whose forget gate starts open, shorten the sequences, or "
                "pool or attend over all times. If sequences end in padding, mask it.",
                short[0][0],
            )
            return


def _has_gradients(history: History, code: str) -> bool:
    if not (found := bool(history.names("activation_grad") or history.names("state_grad"))):
        history.skip(code, "no layer's gradient was recorded")
    return found


def _slope(history: History, steps: slice) -> _Slope:
    names = layers(history)[::-1]
    norms = over(np.nanmedian, grid(history, names, "activation_grad", "norm")[:, steps], axis=1)
    return _Slope([n for n, norm in zip(names, norms, strict=True) if norm > 0], norms[norms > 0])


def _reaches(history: History, steps: Array) -> dict[str, list[tuple[int, Reach, int]]]:
    """By state: the step, what became of the gradient, and the sequence's length."""
    if not history.names("state_grad"):
        return {}
    found: dict[str, list[tuple[int, Reach, int]]] = {}
    for name, rows in history.rows("state_grad", ["time_index", "time_norm"], steps).items():
        backwards = bool(history.facts(name).get("backwards"))
        for row in rows:
            if row["time_norm"] is not None:
                profile = Profile(row["time_index"], row["time_norm"])
                entry = row["step"], reach(profile, backwards), len(profile.time)
                found.setdefault(name, []).append(entry)
    return found


def _initialiser(history: History) -> str:
    return history.by_framework(
        'with kernel_initializer="he_normal"',
        torch="with torch.nn.init.kaiming_normal_",
        graph="with tf.compat.v1.variance_scaling_initializer(2.0)",
    )
