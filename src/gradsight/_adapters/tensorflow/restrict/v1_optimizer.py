"""Keeps a `tf.compat.v1` optimizer's updates to parts of its variables.

The chosen block of a variable and of its slots is copied to scratch variables, the optimizer runs
on those, and they are copied back. An optimizer with an `apply_gradients` of its own may keep state
that is no slot. It runs on the whole variable, and the rest is then put back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._capture.patches import Original, Patches
from gradsight._core.errors import GradsightError
from gradsight._core.parts import Part, untrained
from ..graph import compat
from ..graph.variables import RESTRICTING, SCRATCH
from ..graph.wiring import Op
from ..shapes import full_shape, static_shape
from .block import Block, classify
from .own_state import state_of

v1 = tf.compat.v1
Pairs = list[tuple[Any, Any]]  # gradients and their variables
Blocks = dict[int, Block]  # by their places among the pairs


def restrict(
    optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
) -> AbstractContextManager[None] | None:
    if not isinstance(optimizer, v1.train.Optimizer):
        return None
    for variable, _ in parts:
        if not isinstance(variable, tf.Variable):
            raise untrained(getattr(variable, "name", type(variable).__name__))
        if not hasattr(variable, "op"):
            raise GradsightError(
                "A tf.compat.v1 optimizer can be restricted in a graph only. For eager code and "
                "tf.function, use a Keras optimizer."
            )
    chosen = [(v, Part.of(v.op.name, full_shape(v), index, classify)) for v, index in parts]
    return _hooked(optimizer, partial(_apply, optimizer, chosen, on_update))


@contextmanager
def _hooked(optimizer: Any, around: Callable[..., Op]) -> Iterator[None]:
    with Patches() as patches:
        patches.wrap(optimizer, "apply_gradients", around)
        yield


def _apply(
    optimizer: Any,
    chosen: Sequence[tuple[Any, Part]],
    on_update: Callable[[], None],
    original: Original,
    grads_and_vars: Any,
    *args: Any,
    **kwargs: Any,
) -> Op:
    pairs = list(grads_and_vars)
    places = {id(v): i for i, (gradient, v) in enumerate(pairs) if gradient is not None}
    blocks: Blocks = {}
    for variable, part in chosen:
        if (place := places.get(id(variable))) is None:
            raise untrained(part.name)
        if not part.is_whole:
            with tf.name_scope(RESTRICTING):
                blocks[place] = Block(part, pairs[place][0])
    on_update()
    optimizer = compat.without_loss_scaling(optimizer)
    is_plain = type(optimizer).apply_gradients is v1.train.Optimizer.apply_gradients
    run = _on_scratch if is_plain else _keeping_the_rest
    with tf.control_dependencies([check for block in blocks.values() for check in block.checks]):
        update, writes = run(optimizer, pairs, blocks, lambda new: original(new, *args, **kwargs))
    train_op = tf.group(update, *writes, name="restricted")
    listed = v1.get_collection_ref(v1.GraphKeys.TRAIN_OP)
    listed[:] = [train_op if op is update else op for op in listed]
    return train_op


def _on_scratch(
    optimizer: Any, pairs: Pairs, blocks: Blocks, apply: Callable[[Pairs], Op]
) -> tuple[Op, list[Any]]:
    compat.create_slots(optimizer, [v for gradient, v in pairs if gradient is not None])
    copies, loads, slots = [], [], []
    with tf.name_scope(RESTRICTING):
        for place, block in blocks.items():
            gradient, variable = pairs[place]
            scratch, load = _scratch(variable, block)
            pairs[place] = block.of_gradient(gradient), scratch
            copies.append((block, variable, scratch))
            loads.append(load)
            for name in optimizer.get_slot_names():
                slot = stand_in = optimizer.get_slot(variable, name)
                if slot is not None and slot.shape == variable.shape:
                    stand_in, load = _scratch(slot, block)
                    copies.append((block, slot, stand_in))
                    loads.append(load)
                slots.append((name, scratch, stand_in))
    with tf.control_dependencies(loads), compat.lending_slots(optimizer, slots):
        update = apply(pairs)
    with tf.control_dependencies([update]), tf.name_scope(RESTRICTING):
        return update, [_write_back(*copy) for copy in copies]


def _scratch(variable: Any, block: Block) -> tuple[Any, Any]:
    """A variable for a copy of the block, and the op that loads it.

    It is in no collection and is assigned before each use, so nothing has to initialise it.
    """
    values, is_resource = block.read(variable), variable.op.type == "VarHandleOp"
    with variable.graph.name_scope(None):
        scratch = v1.Variable(
            lambda: tf.zeros([size or 0 for size in static_shape(values) or ()], values.dtype),
            trainable=False,
            collections=[],
            name=f"{variable.op.name}/{SCRATCH}",
            shape=values.shape if is_resource else tf.TensorShape(None),  # none or all, for a ref
            use_resource=is_resource,
            constraint=variable.constraint if block.keeps_axes else None,
        )
    load = v1.assign(scratch, values, validate_shape=False)
    compat.read_after(scratch, load)
    return scratch, load


def _write_back(block: Block, variable: Any, scratch: Any) -> Any:
    written = block.write(variable, scratch.read_value())
    if variable.constraint is None or block.keeps_axes:
        return written
    with tf.control_dependencies([written]):  # the constraint may need the variable's axes
        return block.write(variable, block.read(variable.constraint(variable.read_value())))


def _keeping_the_rest(
    optimizer: Any, pairs: Pairs, blocks: Blocks, apply: Callable[[Pairs], Op]
) -> tuple[Op, list[Any]]:
    with tf.name_scope(RESTRICTING):
        for place, block in blocks.items():
            gradient, variable = pairs[place]
            pairs[place] = block.masked(gradient), variable
        saved = tf.no_op()  # its inputs follow, once the optimizer has made its state
    with tf.control_dependencies([saved]):
        update = apply(pairs)
    writes = []
    with tf.name_scope(RESTRICTING):
        for place, block in blocks.items():
            for state in state_of(optimizer, pairs, place, update):
                before = tf.raw_ops.DeepCopy(x=state.read_value())
                compat.make_wait(saved, before.op)
                with tf.control_dependencies([update]):
                    writes.append(state.assign(tf.where(block.mask, state.read_value(), before)))
    return update, writes
