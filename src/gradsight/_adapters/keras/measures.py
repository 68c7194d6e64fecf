"""The measures of Keras's layers: attention's heads, inference mode, and the ids that they take."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsight._capture.labels import MOST_IDS
from gradsight._core.measures import Measures
from gradsight._core.tensors import Array, OnDevice, Values, dense
from gradsight._stats.attention import of_heads, sample_of
from . import compat, layers

# The subject of a call that stands for attention's mask, which Keras makes from several others.
MASK = ":attention_mask"


def argument(layer: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What this call of the layer has for a parameter, be it by default. None if it has none."""
    if name in kwargs or not layers.is_a(layer, "Layer"):
        return kwargs.get(name)
    for place, (label, parameter) in enumerate(inspect.signature(layer.call).parameters.items()):
        if label == name:
            return args[place] if place < len(args) else parameter.default
    return None


def is_in_inference(layer: Any, flags: Sequence[Any]) -> bool:
    """Whether dropout or batch normalisation that would act in training was not told to train.

    `flags` are the `training` of the calls around it, and of those before it in them.
    """
    role = layers.facts(layer).role
    if role == "dropout":
        is_idle = not (isinstance(rate := getattr(layer, "rate", 0), float) and rate > 0)
    else:
        is_idle = role != "batch_norm" or not layer.trainable
    is_off = all(flag is None or flag is False for flag in flags)
    return is_off and not (is_idle or compat.is_in_learning_phase())


def of_inference(layer: Any) -> Measures:
    variances = compat.moving_variance(layer)
    return {"inference": np.array([variances is not None and (variances == 1).all()])}


def of_attention(query: Any, key: Any, mask: Any, is_causal: bool) -> Measures:
    """The heads' measures, from the projections, which are (examples, time, heads, width)."""
    if not isinstance(query, np.ndarray | OnDevice) or len(query.shape) != 4:
        return {}
    if 0 in (*query.shape, *key.shape):
        return {}
    batch, time, heads, _ = query.shape
    examples, queries = sample_of(batch, heads, time, key.shape[1])
    ours, theirs = _sampled_examples(query, examples)[:, queries], _sampled_examples(key, examples)
    logits = ours.transpose(0, 2, 1, 3) @ theirs.transpose(0, 2, 3, 1) * query.shape[-1] ** -0.5
    if mask is not None:
        mask = mask[:, None] if mask.ndim == 3 else mask
        mask = np.broadcast_to(mask, (batch, logits.shape[1], queries.stop, key.shape[1]))
        logits = np.where(mask[examples, :, queries], logits, -np.inf)
    return of_heads(logits, queries, is_causal)


def _sampled_examples(values: Any, examples: slice) -> Array:
    if not isinstance(values, OnDevice):
        return values[examples].astype("f4")
    mask = np.zeros(values.shape[0], bool)
    mask[examples] = True
    return dense(values.rows(mask))


def as_ids(values: Values | None) -> Array | None:
    """Ids as a copy on the host, since the program may refill them. None if there are too many."""
    if not isinstance(values, np.ndarray | OnDevice) or math.prod(values.shape) > MOST_IDS:
        return None
    return dense(values) if isinstance(values, OnDevice) else values.copy()
