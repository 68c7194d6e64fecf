"""What is kept of a backward pass, so that it can be taken again after its update."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._capture import rerun
from gradsight._capture.rerun import Held
from gradsight._core.observer import MicroBatch, Observer
from gradsight._core.tensors import Array
from ..compat import is_tracing_for_xla
from .forward_log import ForwardLog

# A weight that is held is copied by its update. A table of which a step moves few rows must not be.
_MOST_STATE, _MOST_SPARSE = 2**30, 2**24  # bytes


@dataclass
class Recipe:
    """How to take a backward pass again. In a trace its `Held` are symbolic until it runs."""

    roots: Any  # what stands for the loss, without its scale, and for any given gradients
    weights: Sequence[Any]
    state: Sequence[tuple[Any, Held]]  # each variable's handle, and its value before the pass
    obstacle: str = ""  # why the pass cannot be taken again
    is_for_xla: bool = field(default_factory=is_tracing_for_xla)

    @classmethod
    def of(
        cls, log: ForwardLog, roots: Any, weights: Sequence[Any], gradients: Sequence[Any]
    ) -> "Recipe":
        stand_ins = rerun.mapped(log.stand_in, roots)
        for weight in weights:
            log.keep(weight)
        state = list(log.state.values())
        pairs = zip(weights, gradients, strict=True)
        sparse = (weight for weight, gradient in pairs if isinstance(gradient, tf.IndexedSlices))
        state_bytes = sum(_size(held.tensor) for _, held in state)
        sparse_bytes = sum(map(_size, sparse))
        if state_bytes > _MOST_STATE or sparse_bytes > _MOST_SPARSE:
            return cls(stand_ins, weights, [], "its weights are too large to be kept at each step")
        return cls(stand_ins, weights, state)

    def symbolic(self) -> dict[Held, Any]:
        """The held tensors that have no value yet, and so must be outputs of the trace."""
        held = [*rerun.held_by(rerun.works_behind(self.roots)), *(x for _, x in self.state)]
        held += [each for each in rerun.stand_ins(self.roots) if isinstance(each, Held)]
        return {each: each.tensor for each in held if tf.is_symbolic_tensor(each.tensor)}


# Given a recipe, the values of its `Held`, the loss scale, and an observer.
Replay = Callable[[Recipe, Callable[[Held], Any], float, Observer], None]


class Kept:
    """One run of a backward pass: its loss, its recipe, and the values of the recipe's `Held`."""

    def __init__(
        self, recipe: Recipe | None, values: Mapping[Any, Any], loss: float | None, scale: float
    ) -> None:
        self._recipe, self._values, self.loss, self._scale = recipe, dict(values), loss, scale

    def share_weights_of(self, later: "Kept") -> None:
        """Use a later run's copy of the weights. No update came between, so one copy will do."""
        if self._recipe and later._recipe:
            theirs = {id(handle): later._value_of(held) for handle, held in later._recipe.state}
            for handle, held in self._recipe.state:
                if id(handle) in theirs and held.tensor.dtype.is_floating:
                    self._values[held] = theirs[id(handle)]

    def forget(self) -> None:
        self._recipe, self._values = None, {}

    def micro_batch(self, replay: Replay | None, obstacle: str = "") -> MicroBatch:
        if (recipe := self._recipe) is None:
            return MicroBatch(self.loss, obstacle=obstacle or "its forward pass was not kept")
        batch = partial(rerun.batch_of, rerun.works_behind(recipe.roots), self._read)
        found = MicroBatch(self.loss, batch, obstacle=obstacle or recipe.obstacle)
        if replay and not found.obstacle:
            found.replays = [partial(replay, recipe, self._value_of, self._scale)]
        return found

    def _value_of(self, held: Held) -> Any:
        return self._values.get(held, held.tensor)

    def _read(self, leaf: Any) -> Array | None:
        if isinstance(leaf, Held) and not leaf.is_cut:
            return np.array(self._value_of(leaf))
        return None


def _size(tensor: Any) -> int:
    return math.prod(size or 1 for size in tensor.shape) * tensor.dtype.size
