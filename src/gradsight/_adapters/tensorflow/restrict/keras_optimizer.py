"""Keeps a Keras 3 optimizer's updates to parts of its variables.

An elementwise optimizer runs on views of the chosen block, so cost follows the block. Any other
runs on the whole variable, with zeros for the other gradients, and the rest is then put back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import layers, optimizers
from gradsight._adapters.keras.compat import backend_variable
from gradsight._capture.patches import Original, Patches
from gradsight._core.errors import GradsightError
from gradsight._core.identity import IdentityMap
from gradsight._core.parts import Part, untrained
from ..shapes import full_shape
from ..tape import hook_set, names
from ..tape.hook_set import HOOKS
from .block import Block, classify
from .views import Masked, OnesElsewhere, View

EVER_RESTRICTED: IdentityMap[None] = IdentityMap()  # a trace stays restricted after the block


def restrict(
    optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
) -> AbstractContextManager[None] | None:
    """For `fit`, the compiled model stands in the optimizer's place."""
    model = optimizer if layers.is_model(optimizer) else None
    optimizer = optimizer if model is None else getattr(model, "optimizer", None)
    if model is not None and optimizer is None:
        raise GradsightError(f"The model {model.name!r} has no optimizer yet. Compile it first.")
    base = optimizers.base_class(optimizer, backend="tensorflow")
    return None if base is None else _Restriction(optimizer, parts, on_update).hooks(base, model)


class _Restriction:
    def __init__(
        self, optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
    ) -> None:
        self._optimizer, self._on_update = optimizer, on_update
        for variable, _ in parts:
            if not names.is_variable(variable):
                raise untrained(getattr(variable, "path", type(variable).__name__))
        self._given = parts
        self._parts()  # raises now if an index does not fit

    @contextmanager
    def hooks(self, base: type, model: Any | None) -> Iterator[None]:
        if self._optimizer.built or model is not None:
            trained = model.trainable_variables if model is not None else None
            self._require_among(trained or optimizers.variables_of(self._optimizer))
        with Patches() as patches:
            hook_set.hook(patches, base, optimizers.UPDATE, self._update)
            hook_set.hook(patches, base, optimizers.FINALIZE, self._finalize)
            if model is not None:
                model.train_function = None
                patches.callback(setattr, model, "train_function", None)
            yield

    def _parts(self) -> list[tuple[Any, Part]]:
        """The parts, read anew for each update, since the user may have changed an index."""

        def as_index(item: Any) -> Any:
            return classify(backend_variable(item))

        return [
            (variable, Part.of(_name(variable), full_shape(variable), index, as_index))
            for variable, index in self._given
        ]

    def _require_among(self, trained: Sequence[Any]) -> None:
        known = {id(backend_variable(variable)) for variable in trained}
        for variable, _ in self._given:
            if id(backend_variable(variable)) not in known:
                raise untrained(_name(variable))

    def _covers(self, optimizer: Any) -> bool:
        return any(optimizer is each for each in optimizers.members(self._optimizer))

    def _narrowed_parts(self) -> list[tuple[Any, Part]]:
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise GradsightError("restrict works on one replica. Train outside the strategy.")
        self._require_among(optimizers.variables_of(self._optimizer))
        return [(variable, part) for variable, part in self._parts() if not part.is_whole]

    def _update(
        self, original: Original, optimizer: Any, gradients: Any, variables: list[Any]
    ) -> None:
        if not self._covers(optimizer):
            return original(optimizer, gradients, variables)
        self._on_update()
        places = {id(backend_variable(variable)): i for i, variable in enumerate(variables)}
        gradients, updated, blocks, checks = list(gradients), list(variables), [], []
        for variable, part in self._narrowed_parts():
            place = places.get(id(backend_variable(variable)))
            reaching = None if place is None else _reaching(optimizer, variable, gradients[place])
            block = Block(part, reaching)
            checks += block.checks  # a MultiOptimizer's first member waits for the others' too
            if optimizers.trains(optimizer, variable):
                blocks.append((variable, place, block))
            EVER_RESTRICTED[backend_variable(variable)] = None
            if HOOKS.op_log:
                HOOKS.op_log.restricted.add(HOOKS.op_log.handle(variable))
        with tf.control_dependencies(checks), ExitStack() as afterwards:
            if checks:
                optimizers.wait_with_counting(optimizer)
                optimizers.wait_with_counting(self._optimizer)
            for variable, place, block in blocks:
                on_views = optimizers.is_elementwise(optimizer)
                use = _viewing if on_views else _keeping_the_rest
                afterwards.enter_context(use(optimizer, variable, block))
                if place is None:
                    continue
                if on_views:
                    gradients[place] = block.of_gradient(gradients[place])
                    updated[place] = View(variables[place], block)
                else:
                    gradients[place] = block.masked(gradients[place])
                    earlier = optimizers.accumulated_gradient(optimizer, variable)
                    if earlier is not None:
                        earlier.assign(block.masked(earlier))  # hidden from clipping
                if variables[place].constraint is not None:
                    # Keras goes through this list again to apply constraints, which may need axes.
                    window = block if block.keeps_axes else Masked(block.mask)
                    variables[place] = View(variables[place], window)
            return original(optimizer, gradients, updated)

    def _finalize(self, original: Original, optimizer: Any, variables: Any) -> None:
        """At the end of `fit`, weights are overwritten with their moving averages."""
        if not (self._covers(optimizer) and optimizer.use_ema and optimizer.built):
            return original(optimizer, variables)
        with ExitStack() as afterwards:
            for variable, part in self._narrowed_parts():
                if optimizers.trains(optimizer, variable):
                    block = Block(part, None)
                    afterwards.enter_context(_keeping_the_rest(optimizer, variable, block))
            return original(optimizer, variables)


def _viewing(optimizer: Any, variable: Any, block: Block) -> AbstractContextManager[None]:
    return optimizers.replacing_state(optimizer, variable, lambda state: View(state, block))


@contextmanager
def _keeping_the_rest(optimizer: Any, variable: Any, block: Block) -> Iterator[None]:
    kept = []
    for state, reduced_axis in optimizers.state_of(optimizer, variable):
        chosen = block.mask if reduced_axis is None else tf.reduce_any(block.mask, reduced_axis)
        view = View(state, Masked(~chosen))
        kept.append((view, view.read_value()))
    divisors, window = optimizers.bare_divisors(optimizer), OnesElsewhere(block.mask)
    with optimizers.replacing_state(optimizer, variable, lambda s: View(s, window), divisors):
        yield  # 0 / 0 in the rest would reach the chosen through the update's norm
    for view, before in kept:
        view.assign(before)


def _reaching(optimizer: Any, variable: Any, gradient: Any) -> Any:
    """A tensor that is nonzero in the rows that the step touches, in earlier micro-batches too."""
    earlier = optimizers.accumulated_gradient(optimizer, variable)
    if earlier is None:
        return gradient
    return tf.abs(tf.convert_to_tensor(gradient)) + tf.abs(tf.cast(earlier, gradient.dtype))


def _name(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")
