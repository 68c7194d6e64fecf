"""The forms in which a training step is named: a compiled Keras model, or a function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._core.observer import StepCall
from gradsight._core.source import live_frames
from gradsight._core.walk import leaves
from ...tape import functions
from .first_batch import first_batch


def prepared(call: StepCall) -> tuple[Callable[[], object], dict[str, Any]]:
    """A function that takes the step, and the arrays that it is given, by the user's names."""
    if layers.is_model(call.step):
        batch = first_batch(call.step, *call.args, **call.kwargs)
        data = tuple(batch.values()) if len(batch) > 1 else batch["x"]
        arrays = {label: leaf for label, leaf in leaves(batch) if is_array(leaf)}
        return partial(call.step.train_step, data), arrays
    return call.call_function, call.arrays(is_array)


def is_array(thing: Any) -> bool:
    return isinstance(thing, np.ndarray | tf.Tensor) and len(thing.shape) > 0


def under_way() -> StepCall | None:
    """The Keras step or the `tf.function` that is running now."""
    frames = list(live_frames())[::-1]
    for frame in frames:
        if frame.f_code.co_name == "train_step" and frame.f_code.co_argcount == 2:
            model, data = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2])
            if layers.is_model(model) and getattr(model, "optimizer", None) is not None:
                return StepCall(model, data if isinstance(data, tuple) else [data])
    for frame in frames:
        if frame.f_code is functions.run_as_python.__code__:
            return StepCall(*(frame.f_locals[name] for name in ("function", "args", "kwargs")))
    return None
