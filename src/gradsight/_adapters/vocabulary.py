"""Turns the names that frameworks give their own classes, ops and losses into facts."""

import re
from functools import cache
from typing import Literal

from gradsight._core.facts import LayerFacts, Loss, LossFacts, OptimizerFacts
from gradsight._core.roles import LayerRole

# In each table the first pattern that fits counts.
# The roles that a subclass keeps even with a forward method of its own. It loses any other.
_FAMILIES: dict[LayerRole, str] = {
    "batch_norm": r".*BatchNorm.*",
    "rescaling": r"Rescaling|Normalization",
    "normalization": r".*Norm.*",
    "lookup": r".*(Embed|Gather|Lookup).*",
    "recurrent": r".*(RNN|LSTM|GRU|Bidirectional).*",
    "attention": r".*Attention.*",
    "separable": r".*(Depthwise|Separable).*",
    "dropout": r".*Dropout.*",
}
_ROLES: dict[LayerRole, str] = _FAMILIES | {
    "product": r"(Dense|Linear)(General)?|LazyLinear|(Batch)?MatMul(V\d)?",
    "convolution": r"(Lazy)?Conv(Transpose)?(\d[dD])?(Transpose)?",
    "activation": r"Activation|(Log)?Soft(max|plus)|Sigmoid|Tanh|.*(ReLU|Relu|ELU|SiLU)6?",
    "copy": r"Flatten|Unflatten|Reshape|Squeeze|ExpandDims|Identity",
    "mean": r".*(Avg|Average)Pool.*",
    "add": r"BiasAdd|Add|AddV2",
    "subtract": r"Sub",
    "multiply": r"Mul",
    "divide": r"RealDiv",
    "squared_difference": r"SquaredDifference",
    "log": r"Log",
    "clip": r"Maximum|Minimum|ClipByValue",
    "softmax_loss": r"SoftmaxCrossEntropyWithLogits",
    "sparse_softmax_loss": r"SparseSoftmaxCrossEntropyWithLogits",
}
# For a loss's name in small letters, without underscores.
_LOSSES: dict[Loss, str] = {
    "sparse": r"sparse.*crossentropy|^crossentropy$",
    "binary": r"(binary|sigmoid).*crossentropy",
    "categorical": r"(categorical|softmax).*crossentropy",
    "likelihood": r"^nllloss$",
    "distance": r"^mean(squared|absolute)|^(mse|mae|huber|smoothl1|l1|logcosh)(loss)?$",
}
# By whether they are adaptive.
_OPTIMIZERS = {True: r"(?i)ada|rms|lion|lamb|muon|rprop", False: r"SGD|GradientDescent|Momentum"}


def role_named(class_or_op: str, tensor: str = "") -> LayerRole | None:
    """`tensor` is its name in a graph, where a sigmoid loss is known only by its scope."""
    if class_or_op == "Mul" and "logistic_loss" in tensor:
        return "sigmoid_loss"
    return next((role for role, fits in _ROLES.items() if re.fullmatch(fits, class_or_op)), None)


@cache
def class_facts(
    layer_class: type, libraries: tuple[str, ...], forward: str, activation: str | None
) -> LayerFacts:
    """From the nearest class that one of these libraries defines. `forward` names the method."""
    for place, ancestor in enumerate(layer_class.__mro__):
        if ancestor.__module__.startswith(libraries):
            role = role_named(ancestor.__name__)
            is_changed = any(forward in vars(each) for each in layer_class.__mro__[:place])
            role = None if is_changed and role not in _FAMILIES else role
            if role in ("product", "convolution"):
                activation = activation or "linear"
            return LayerFacts(layer_class.__name__, role, place == 0, activation)
    return LayerFacts(layer_class.__name__, None, False, activation)


@cache
def loss_facts(loss: str, from_logits: bool | None = None) -> LossFacts:
    plain = loss.lower().replace("_", "")
    kind = next((kind for kind, fits in _LOSSES.items() if re.search(fits, plain)), None)
    return LossFacts(loss, kind, from_logits)


@cache
def optimizer_facts(optimizer_class: type, weight_decay: float | None) -> OptimizerFacts:
    names = " ".join(each.__name__ for each in optimizer_class.__mro__)
    found = (is_adaptive for is_adaptive, fits in _OPTIMIZERS.items() if re.search(fits, names))
    return OptimizerFacts(next(found, None), weight_decay)


def weight_purpose(label: str) -> Literal["bias", "recurrent"] | None:
    if "recurrent_kernel" in label or "weight_hh" in label:
        return "recurrent"
    return "bias" if "bias" in label else None
