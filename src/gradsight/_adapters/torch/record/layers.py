"""What can be told of a module, or of what it gives, by looking at it."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

_CHANNELS_FIRST = re.compile(r".*[123]d|GroupNorm|SyncBatchNorm|Upsample|PixelShuffle")
_FEATURES_LAST = nn.Linear, nn.Embedding, nn.LayerNorm, nn.RNNBase, nn.MultiheadAttention
_ACTIVATIONS = {
    nn.ReLU: "relu", nn.ReLU6: "relu6", nn.LeakyReLU: "leaky_relu", nn.PReLU: "prelu",
    nn.ELU: "elu", nn.SELU: "selu", nn.GELU: "gelu", nn.SiLU: "silu", nn.Mish: "mish",
    nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.Softmax: "softmax", nn.LogSoftmax: "log_softmax",
    nn.Softplus: "softplus",
}  # fmt: skip


def feature_axis(module: Any, rank: int, inherited: int) -> int:
    """Where a module's neurons lie. `inherited` is the axis of the last tensor of this rank."""
    if rank < 3 or isinstance(module, _FEATURES_LAST):
        return -1
    own = (cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn."))
    if found := next(filter(None, (_CHANNELS_FIRST.fullmatch(c.__name__) for c in own)), None):
        is_unbatched = found[0].endswith(f"{rank - 1}d") and "Norm" not in found[0]
        return 0 if is_unbatched else 1
    return inherited


def facts(module: Any) -> dict[str, Any]:
    activation = _ACTIVATIONS.get(type(module))
    return {"type": type(module).__name__} | ({"activation": activation} if activation else {})


def parts(structure: Any) -> dict[str, Any]:
    """The tensors in it, keyed "" or, of several, ":0" or ":key"."""
    found = dict(_leaves(structure, ""))
    if len(found) == 1 and isinstance(structure, tuple | list):
        return {"": found.popitem()[1]}
    return found


def _leaves(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    items: Any = ()
    if isinstance(structure, nn.utils.rnn.PackedSequence):
        yield path, structure.data
    elif isinstance(structure, torch.Tensor):
        yield path, structure
    elif isinstance(structure, Mapping):
        items = structure.items()
    elif isinstance(structure, tuple | list):
        keys = getattr(structure, "_fields", range(len(structure)))
        items = zip(keys, structure, strict=True)
    elif dataclasses.is_dataclass(structure):
        items = ((f.name, getattr(structure, f.name)) for f in dataclasses.fields(structure))
    for key, item in items:
        yield from _leaves(item, f"{path}:{key}")
