"""What the hooks send to the listeners.

A `StepOutput` is a note, fixed when the step is traced, and tensors, which are symbolic in a trace
and get their values each time that it runs. The note refers to the tensors by their places.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras.calls import WiredCall
from gradsight._core.tensors import Array, Sparse, Values, dense, total
from ..device import on_device
from . import compat


class SparsePlace(NamedTuple):
    positions: int
    values: int
    shape: int


Place = int | SparsePlace


@dataclass
class Loop:
    """A recurrent layer's call. It holds nests of tensors, or in a note their places."""

    given: dict[str, Any]  # what it began from
    training: Any
    states: list[Any] = field(default_factory=list)  # as its body makes them, if that can be read
    stacks: dict[str, list[Any]] | None = None  # "states" and "gradients", the last step first


class Through(NamedTuple):
    """Each flattened state and its gradient as (batch, time, ...), in input order."""

    states: list[Array]
    gradients: list[Array]


@dataclass
class BackwardNote:
    """A `tape.gradient` with respect to weights. Its scalars are `loss` and `scale`."""

    weights: list[Any]
    tape: object  # stands for what the tape recorded
    target: object  # the same for the gradients of one loss on that tape
    enclosed: bool  # by another tape, so perhaps only part of a larger forward pass
    reached: frozenset[int] = frozenset()  # the ids of the weights that have a gradient
    gradients: list[Place | None] = field(default_factory=list)
    calls: list[WiredCall] = field(default_factory=list)
    hidden: list[Any] = field(default_factory=list)  # subjects called where the tape cannot see
    recipe: Any = None  # by which it can be taken again
    over_replicas: Literal["sum", "mean"] | None = None  # how their losses make the whole loss


@dataclass
class UpdateNote:
    """An optimizer's `apply`, or with no optimizer an assignment to a weight by hand.

    Its scalars are `learning_rate`, `counter`, `loss_scale` and `next_loss_scale`, where known.
    """

    optimizer: Any | None
    weights: list[Any]
    sources: Sequence[BackwardNote] = ()  # of its gradients, if all came straight from tapes
    gradients: list[Place | None] = field(default_factory=list)
    before: list[Place] = field(default_factory=list)
    after: list[Place] = field(default_factory=list)
    sums_replicas: bool = True  # False if the user has done that already


Note = BackwardNote | UpdateNote


@dataclass
class StepOutput:
    note: Note
    scalars: dict[str, Any] = field(default_factory=dict)
    probes: dict[Any, Any] = field(default_factory=dict)  # as `samples.probed` gives them
    extras: dict[Any, Any] = field(default_factory=dict)  # vectors of norms, and a recipe's values
    tensors: list[Any] = field(default_factory=list)  # empty on a step that nobody records
    others: list["StepOutput"] = field(default_factory=list)  # from the other local replicas
    _places: dict[int, int] = field(default_factory=dict)

    def put(self, value: Any) -> Place:
        if isinstance(value, tf.IndexedSlices | tf.SparseTensor):
            parts = value.indices, value.values, value.dense_shape
            return SparsePlace(*(self._put_dense(part) for part in parts))
        return self._put_dense(value)

    def _put_dense(self, tensor: Any) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._places[id(tensor)]

    def values(self, place: Place) -> Values:
        """The values for statistics. A large tensor on a GPU stays there."""
        if isinstance(place, int) and (held := on_device(self.tensors[place])):
            return held
        return self.get(place)

    def get(self, place: Place) -> Values:
        """The values on the host, as a view of TensorFlow's memory if they are there already."""
        if isinstance(place, SparsePlace):
            positions, values, shape = (_view(self.tensors[i]) for i in place)
            rows = positions.reshape(-1, 1) if positions.ndim == 1 else positions
            return Sparse.summed(rows, values, tuple(shape.tolist()))
        return _view(self.tensors[place])

    def tensor(self, place: Place) -> Any:
        """The same as a dense tensor, where it lies."""
        if isinstance(place, SparsePlace):
            return tf.cast(dense(self.get(place)), self.tensors[place.values].dtype)
        return self.tensors[place]

    def replicas(self) -> list["StepOutput"]:
        return [self, *self.others]

    def gradient(self, index: int) -> Values | None:
        """The gradient of the note's weight at this index, summed over the replicas."""
        places = [(part, part.note.gradients[index]) for part in self.replicas()]
        terms = [part.values(place) for part, place in places if place is not None]
        return reduce(total, terms) if terms else None

    def _light(self) -> list[dict[Any, Any]]:
        return [self.scalars, self.probes, self.extras]

    def contents(self, full: bool) -> list[Any]:
        """Its tensors, flat. The light form, which every step sends, is a prefix of the full."""
        parts = self.replicas()
        light = [x for part in parts for each in part._light() for x in each.values()]
        return light + [tensor for part in parts for tensor in part.tensors] if full else light

    def refilled(self, contents: Sequence[Any]) -> "StepOutput":
        """The same note with other tensors, given in the order of `contents`."""
        rest, parts = iter(contents), []
        for part in self.replicas():
            scalars, probes, extras = ({key: next(rest) for key in x} for x in part._light())
            parts.append(StepOutput(part.note, scalars, probes, extras))
        for new, part in zip(parts, self.replicas(), strict=True):
            new.tensors = list(islice(rest, len(part.tensors)))
        parts[0].others = parts[1:]
        return parts[0]


def _view(tensor: Any) -> Any:
    return np.asarray(compat.host_memory(tensor))
