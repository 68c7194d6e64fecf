"""What can be told of a module, or of what it gives, by looking at it."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from gradsight._adapters.settings import settings_of
from gradsight._adapters.vocabulary import class_facts
from gradsight._capture.events import Axes
from gradsight._capture.labels import MOST_IDS
from gradsight._capture.names import parts_of
from gradsight._core.facts import LayerFacts
from gradsight._core.measures import Measures
from gradsight._core.tensors import Array
from ..tensors.values import copy_of

_CHANNELS_FIRST = re.compile(r".*[123]d|GroupNorm|SyncBatchNorm|Upsample|PixelShuffle")
_FEATURES_LAST = nn.Linear, nn.Embedding, nn.LayerNorm, nn.RNNBase, nn.MultiheadAttention
_LAST, _BY_EXAMPLE = Axes(-1), Axes(-1, 0)
_ACTIVATIONS = {
    nn.ReLU: "relu", nn.ReLU6: "relu6", nn.LeakyReLU: "leaky_relu", nn.PReLU: "prelu",
    nn.ELU: "elu", nn.SELU: "selu", nn.GELU: "gelu", nn.SiLU: "silu", nn.Mish: "mish",
    nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.Softmax: "softmax", nn.LogSoftmax: "log_softmax",
    nn.Softplus: "softplus",
}  # fmt: skip


def axes(module: Any, rank: int, inherited: Mapping[int, int]) -> Axes:
    """Of a module's output. `inherited` has the feature axis of the last tensor of each rank."""
    if rank < 3:
        return _BY_EXAMPLE if rank == 2 else _LAST
    if isinstance(module, _FEATURES_LAST):
        return _LAST  # time may come first
    if name := _channels_first_class(module.__class__):
        is_unbatched = name.endswith(f"{rank - 1}d") and "Norm" not in name
        return Axes(0) if is_unbatched else Axes(1, 0)
    feature_axis = inherited.get(rank, -1)
    return Axes(feature_axis, 0 if feature_axis == 1 else None)


@cache
def _channels_first_class(module_class: type) -> str | None:
    own = (cls.__name__ for cls in module_class.__mro__ if cls.__module__.startswith("torch.nn."))
    return next(filter(_CHANNELS_FIRST.fullmatch, own), None)


def facts(module: Any) -> LayerFacts:
    return _facts(module.__class__, vars(module).get("nonlinearity") == "tanh")


@cache
def _facts(module_class: type, has_tanh: bool) -> LayerFacts:
    is_tanh = has_tanh or issubclass(module_class, nn.GRU | nn.GRUCell)
    activation = "tanh" if is_tanh else _ACTIVATIONS.get(module_class)
    return class_facts(module_class, ("torch.",), "forward", activation)


def settings(module: Any) -> dict[str, Any]:
    found, role = settings_of(vars(module)), facts(module).role
    if role not in ("dropout", "batch_norm"):
        found.pop("training", None)
    if role == "batch_norm" and "momentum" in found:
        found["decay"] = round(1 - found["momentum"], 12)
    return found


def unit_axis(module: Any) -> int | None:
    """Where the neurons lie in a module's weights. In the user's own class, anywhere."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return -1
    if getattr(module, "transposed", False) is True:
        return 1
    return 0 if facts(module).role else None


def inference_mode(module: Any) -> list[Callable[[], Measures]]:
    """A measure that flags dropout, or a batch norm that is not frozen, in eval mode."""
    if getattr(module, "training", True):
        return []
    if facts(module).role == "dropout" and getattr(module, "p", 0) > 0:
        return [lambda: {"inference": np.zeros(1)}]
    is_tracking = facts(module).role == "batch_norm" and module.running_var is not None
    if is_tracking and all(each.requires_grad for each in module.parameters()):
        variances = copy_of(module.running_var)
        return [lambda: {"inference": (variances() == 1).all(keepdims=True)}]
    return []


def ids_among(tensors: Iterable[Any]) -> Callable[[], Array] | None:
    matrices = (x for x in tensors if type(x) is torch.Tensor and x.ndim == 2 and not x.is_nested)
    found = (x for x in matrices if not x.is_floating_point() and x.numel() <= MOST_IDS)
    return next(map(copy_of, found), None)


def parts(structure: Any) -> dict[str, Any]:
    return {"": structure} if type(structure) is torch.Tensor else parts_of(structure, _as_tensor)


def arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    """The tensors that a module was given. A lone one has no part in its name."""
    if len(args) + len(kwargs) == 1:
        [only] = args or kwargs.values()
        return {"": only} if type(only) is torch.Tensor else parts([only])
    return parts(args) | parts(kwargs) if kwargs else parts(args)


def _as_tensor(given: Any) -> Any | None:
    if isinstance(given, nn.utils.rnn.PackedSequence):
        return given.data
    return given if isinstance(given, torch.Tensor) else None
