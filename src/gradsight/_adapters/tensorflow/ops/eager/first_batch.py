"""The batch with which `fit` would begin."""

import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from gradsight._core.errors import GradsightError

_PARTS = "x", "y", "sample_weight"
_OPTIONS = "batch_size", "class_weight"  # the others of `fit` do not change a batch


def first_batch(
    model: Any, x: Any = None, y: Any = None, sample_weight: Any = None, **options: Any
) -> dict[str, Any]:
    """The batch, by the names of `fit`'s arguments. Arrays are one batch, without `batch_size`."""
    if getattr(model, "optimizer", None) is None:
        raise GradsightError(
            f"The model {model.name!r} is not compiled. Call its compile method, or pass a "
            "function that takes one training step."
        )
    if x is None:
        raise GradsightError("A batch must follow the model, as in gs.check(model, x, y).")
    keras = next(each for each in keras_compat.flavours() if isinstance(model, each.Model))
    if unknown := sorted(options.keys() - inspect.signature(keras.Model.fit).parameters.keys()):
        raise GradsightError(f"{unknown[0]}= is no argument of fit, nor of this function.")
    options = {name: options[name] for name in _OPTIONS if options.get(name) is not None}
    parts = [x, y, sample_weight]
    while parts[-1] is None:
        parts.pop()
    if options or not _is_in_memory(parts):
        first = _from_fit(keras, dict(zip(_PARTS, parts, strict=False)) | options)
        parts = list(first) if isinstance(first, tuple) else [first]
    return dict(zip(_PARTS, map(_as_tensors, parts), strict=False))


def _is_in_memory(given: Any) -> bool:
    if isinstance(given, dict | list | tuple):
        return all(map(_is_in_memory, given.values() if isinstance(given, dict) else given))
    return given is None or np.isscalar(given) or tf.is_tensor(given) or hasattr(given, "__array__")


class _Drawn(Exception):
    """Carries a batch out of `fit`."""


def _from_fit(keras: Any, arguments: dict[str, Any]) -> Any:
    """Keras turns data into batches in many ways, all private, so a stand-in model is fitted."""

    def draw(batches: Any) -> None:
        raise _Drawn(next(batches))

    def make_train_function(stand_in: Any, *_: Any) -> Any:
        stand_in.train_function = draw
        return draw

    kind = type("StandIn", (keras.Model,), {"make_train_function": make_train_function})
    stand_in = kind(name="stand_in")
    stand_in.compile(keras.optimizers.SGD(name="stand_in"), run_eagerly=True)
    if shape := getattr(tf.nest.flatten(arguments["x"])[0], "shape", None):
        arguments.setdefault("batch_size", shape[0])
    try:
        stand_in.fit(**arguments, shuffle=False, verbose=0)
    except _Drawn as drawn:
        return drawn.args[0]
    except (TypeError, ValueError) as error:
        raise GradsightError(f"fit cannot make a batch of this data: {error}") from error
    raise GradsightError("The data holds no batch.")


def _as_tensors(part: Any) -> Any:
    """As `fit` would hand them to the step."""
    if isinstance(part, dict):
        return {key: _as_tensors(item) for key, item in part.items()}
    if isinstance(part, list | tuple) and all(hasattr(item, "shape") for item in part):
        return tuple(map(_as_tensors, part))
    if part is None or tf.is_tensor(part):
        return part
    array = np.asarray(part)
    return tf.constant(array.astype(tf.keras.backend.floatx()) if array.dtype == float else array)
