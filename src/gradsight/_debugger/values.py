"""From a name as it was typed to values, or to statistics where the values were not kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradsight._core.errors import GradsightError, listing
from gradsight._core.patterns import ElementPattern
from gradsight._core.tensors import KINDS, Array, Kind, widened
from gradsight._stats.moments import Moments
from gradsight._stats.summary import Summary
from .commands import View

GRADIENT_OF: dict[Kind, Kind] = {
    "weight": "weight_grad",
    "activation": "activation_grad",
    "state": "state_grad",
}


@dataclass(frozen=True)
class Found:
    """A tensor's values, or else their summary."""

    title: str
    kept: Array | None
    summary: Summary | None = None

    @property
    def values(self) -> Array:
        if self.kept is None:
            raise GradsightError(
                f"The values of {self.title} did not fit in memory. Its statistics are there: "
                "use -s or hist, without an index."
            )
        return self.kept

    @property
    def numbers(self) -> Array:
        if self.values.dtype.kind in "OSUc":
            raise GradsightError(f"{self.title} holds no real numbers, so it has no statistics.")
        return widened(self.values)

    @property
    def moments(self) -> Moments:
        return self.summary.moments if self.summary else Moments.of(self.numbers.ravel())

    def at(self, pattern: ElementPattern) -> "Found":
        if pattern.text == pattern.name:
            return self
        pattern.count(self.values.shape)  # raises where the index does not fit
        index = pattern.text[len(pattern.name) :]
        return Found(self.title + index, np.asarray(self.values[pattern.index]))


def split_index(view: View, typed: str) -> tuple[str, ElementPattern]:
    """A tensor's name, and the index that follows it. A name may itself end in brackets."""
    is_whole = typed in view.names or typed in view.ops.arguments
    pattern = ElementPattern(typed, typed, (...,)) if is_whole else ElementPattern.parse(typed)
    fed = view.ops.arguments.get(pattern.name)
    if fed and pattern.name not in view.names:
        return view.tensor_name(fed[0]), pattern
    return view.tensor_name(pattern.name), pattern


def look_up(view: View, name: str, kind: Kind) -> Found | None:
    title = name if kind in GRADIENT_OF else f"{kind} of {name}"
    if (name, kind) in view.unkept:
        return Found(title, None, view.snapshot.summary(name, kind))
    if (name, kind) in view.snapshot:
        return Found(title, np.asarray(view.snapshot[name, kind]))
    if name in view.ops.weights:  # one that the step reads and does not train
        if kind == "weight" and name in view.ops.values:
            return Found(title, np.asarray(view.ops.values[name]))
        if kind == "weight_grad" and (gradient := view.ops.gradient(name)) is not None:
            return Found(title, np.asarray(gradient))
    return None


def own_value(view: View, name: str) -> Found | None:
    """The weight, activation or state itself."""
    return next(filter(None, (look_up(view, name, kind) for kind in GRADIENT_OF)), None)


def own_gradient(view: View, name: str) -> Found | None:
    return next(filter(None, (look_up(view, name, kind) for kind in GRADIENT_OF.values())), None)


def value_of(view: View, name: str, kind: Kind | None = None, number: int | None = None) -> Found:
    """`number` picks one iteration of a loop."""
    iterations = view.ops.iterations.get(name, ())
    # A loop in Python gives each iteration a name too, and then that name means its own value.
    has_own = number is None and (name, "activation") in view.snapshot
    if iterations and kind in (None, "activation") and not has_own:
        return _iteration(name, iterations, number)
    if number:
        raise GradsightError(f"There is only one value of {name!r}. Leave out -n.")
    if found := look_up(view, name, kind) if kind else own_value(view, name):
        return found
    if kinds := [other for other in KINDS if look_up(view, name, other)]:
        raise GradsightError(
            f"{name!r} has no {kind or 'value'} in this step, only {listing(kinds)}. Use -k."
        )
    raise GradsightError(
        f"{name!r} has no value in this step: it is a handle, did not run, or could not be read."
    )


def _iteration(name: str, iterations: Sequence[Array], number: int | None) -> Found:
    count = len(iterations)
    if count == 1 and number is None:
        number = 0
    if number is None or not -count <= number < count:
        raise GradsightError(
            f"A loop made {name!r} {count} times. Choose one with pt -n, from 0 to {count - 1}."
        )
    return Found(f"iteration {number % count} of {name}", np.asarray(iterations[number]))
