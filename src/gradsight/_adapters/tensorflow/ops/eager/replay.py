"""Takes a backward pass of training again, op by op, and leaves no trace of that."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._capture import rerun
from gradsight._capture.patches import Original, Patches
from gradsight._core.errors import GradsightError
from gradsight._core.guard import Guard
from gradsight._core.observer import Observer
from gradsight._core.source import as_if_at
from ...tape import compat, forward, forward_log, updates
from ...tape.examining import Recipe
from ...tape.listener import TapeListener
from ...tape.names import Names
from .dry_run import recorded_by
from .undo import Undo


def replay(
    names: Names, recipe: Recipe, value_of: Callable[[Any], Any], scale: float, observer: Observer
) -> None:
    own_names = copy(names)
    own_names.observer = observer
    with ExitStack() as afterwards:
        if recipe.is_for_xla:
            compat.hook_ops(afterwards.enter_context(Patches()), _drawing_as_xla_does)
        undo = afterwards.enter_context(Undo())
        afterwards.enter_context(recorded_by(TapeListener(own_names, []), undo))
        for handle, held in recipe.state:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value_of(held))
        with tf.GradientTape() as tape:
            tape.watch(list(recipe.weights))
            loss, seeds = rerun.run_again(recipe.roots, value_of)
            if scale != 1:
                unscaled, loss = loss, loss * scale
                scaled = forward.ScaledLoss(loss, tf.constant(scale), unscaled)
                forward.logs[tape].scales.append(scaled)
        gradients = as_if_at(None, tape.gradient, loss, list(recipe.weights), seeds)
        if all(gradient is None for gradient in gradients):
            raise GradsightError("the way from its weights to its loss could not be followed")
        updates.pretend_to_apply(gradients, recipe.weights)


def _drawing_as_xla_does(original: Original, op: compat.EagerOp) -> Any:
    """Run stateless random ops through XLA, which gives other dropout masks from the same seed."""
    kind = tf.compat.as_str(op.op_name)
    if not kind.startswith(("StatelessRandom", "StatelessTruncated")):
        return original(op)
    attrs = dict(zip(op.attrs[::2], op.attrs[1::2], strict=True)) if op.attrs else {}
    draw = partial(forward_log.run_op, kind, attrs, list(op.inputs), None)
    with Guard(lambda *_: None, "drawing random numbers"):
        compiled = tf.function(lambda: draw(), jit_compile=True, autograph=False)
        return compat.call_with_its_captures(compiled.get_concrete_function())
    return original(op)
