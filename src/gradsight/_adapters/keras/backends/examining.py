"""What is kept of a call of `train_step`, so that it can be taken again layer by layer."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from gradsight._capture.names import parts_of
from gradsight._core.observer import MicroBatch, Observer
from gradsight._core.tensors import INPUT, TARGET, Array
from ..framework import KERAS
from . import compat
from .listener import FitListener, ModelListeners

MOST_STATE = 2**30  # bytes of weights, which are copied at each step


def fits(model: Any) -> bool:
    return sum(4 * np.prod(each.shape) for each in model.trainable_weights) <= MOST_STATE


def micro_batch(
    listener: FitListener,
    loss: float | None,
    data: Any,
    again: Callable[[ModelListeners], None] | str,
) -> MicroBatch:
    """`again` takes the step for these listeners and leaves no trace, or says why it cannot."""

    def replay(observer: Observer) -> None:
        names = copy(listener.names)
        names.observer = observer
        own = FitListener(names, [], KERAS)
        own.is_replaying = True
        assert callable(again)
        again(ModelListeners([own]))

    if isinstance(again, str):
        return MicroBatch(loss, partial(_batch_of, data), obstacle=again)
    return MicroBatch(loss, partial(_batch_of, data), [replay])


def _batch_of(data: Any) -> dict[str, Array]:
    keras = compat.keras()

    def read(leaf: Any) -> Array | None:
        is_array = keras.ops.is_tensor(leaf) or isinstance(leaf, np.ndarray)
        return np.array(keras.ops.convert_to_numpy(leaf)) if is_array else None

    given = zip((INPUT, TARGET), keras.utils.unpack_x_y_sample_weight(data), strict=False)
    return {end + part: x for end, nest in given for part, x in parts_of(nest, read).items()}
