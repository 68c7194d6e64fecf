"""How the gradient's size changes on its way back, through layers and through time."""

from typing import NamedTuple

import numpy as np

from gradsight._core.facts import TensorFacts
from gradsight._core.tensors import Array
from gradsight._stats.profile import Profile
from gradsight._stats.reach import Reach, reach
from ...registry import CannotJudge, History
from .motion import grid, layers, nan_reduce
from .wiring import end_of

# A sound initialisation keeps the gradient's norm within about tenfold from end to end.
GROWN, FADED = 30, 200
# Depth compounds. If one layer makes this share of the change, it is a gate, a normalisation or a
# head that starts near zero.
_ONE_LAYER = 0.75
# The hops against the trend may undo this share of those with it. More is a zigzag, as between a
# transformer's norms and its small projections.
_AGAINST = 0.25
SLOPE_STEPS = 8  # the recorded steps at one end of the run that a slope is taken from


class _Slope(NamedTuple):
    """The gradient's norm from the last layer back to the first."""

    names: list[str]
    norms: Array

    @property
    def factor(self) -> float:
        """The first layer's norm over the last's. 1 unless that builds up over several layers."""
        hops = np.diff(np.log(self.norms))
        if len(hops) < 2 or (shares := hops / hops.sum()).max() > _ONE_LAYER:
            return 1.0
        if -shares[shares < 0].sum() > _AGAINST * shares[shares > 0].sum():
            return 1.0
        return float(self.norms[-1] / self.norms[0])

    def __str__(self) -> str:
        change = np.log10(self.norms / self.norms[0]) * np.sign(np.log(self.factor))
        return (
            f"Its norm is {self.norms[0]:.2g} at {self.names[0]!r} and {self.norms[-1]:.2g} at "
            f"{self.names[-1]!r}, and is tenfold off by {self.names[(change >= 1).argmax()]!r}."
        )


def require_gradients(history: History) -> None:
    if not (history.names("activation_grad") or history.names("state_grad")):
        raise CannotJudge("no layer's gradient was recorded")


def slope_of(history: History, steps: slice) -> _Slope:
    names = _longest_chain(history)[::-1]
    norms = nan_reduce(
        np.nanmedian, grid(history, names, "activation_grad", "norm")[:, steps], axis=1
    )
    return _Slope([n for n, norm in zip(names, norms, strict=True) if norm > 0], norms[norms > 0])


def _longest_chain(history: History) -> list[str]:
    """The most layers that each feed the next. An embedding's gradient has a scale of its own."""
    counted = {name for name in layers(history) if history.layer(name).role != "lookup"}
    chains: dict[str, list[str]] = {}
    previous: tuple[str, ...] = ()
    for name in dict.fromkeys([*history.names("activation"), *history.names("activation_grad")]):
        facts = history.facts.of(name, TensorFacts)
        # Where an op hides what feeds a layer, it is taken to follow the one before.
        sources = facts.sources if facts.sources is not None else facts.inputs or previous
        longest = max((chains.get(each, []) for each in sources), key=len, default=[])
        chains[name] = [*longest, name] if name in counted else longest
        previous = previous if end_of(name) else (name,)
    return max(chains.values(), key=len, default=[])


def is_gated(history: History, state: str) -> bool:
    return any(kind in (history.layer(state).type or "") for kind in ("LSTM", "GRU"))


def reaches_in_time(history: History, steps: Array) -> dict[str, list[tuple[int, Reach, int]]]:
    """By state: the step, what became of the gradient, and the sequence's length."""
    if not history.names("state_grad"):
        return {}
    found: dict[str, list[tuple[int, Reach, int]]] = {}
    for name, rows in history.rows("state_grad", ["time_index", "time_norm"], steps).items():
        backwards = bool(history.layer(name).backwards)
        for row in rows:
            if row["time_norm"] is not None:
                profile = Profile(row["time_index"], row["time_norm"])
                entry = row["step"], reach(profile, backwards), len(profile.time)
                found.setdefault(name, []).append(entry)
    return found
