"""The words in which a parting is told, for snapshots and runs alike."""

from collections.abc import Iterable, Mapping

from gradsight._core.errors import GradsightError, nearest
from gradsight._core.tensors import is_data

_NOUNS = {
    "weight": "the weight {}",
    "activation": "the output of {}",
    "state": "the state of {}",
    "activation_grad": "the gradient at {}",
    "state_grad": "the gradient through time of {}",
    "weight_grad": "the gradient of {}",
    "update": "the update of {}",
    "scalar": "{}",
}


def stage(name: str, kind: str) -> str:
    """The part of a step that made the tensor."""
    if is_data(name, kind):
        return "the data"
    if kind in ("activation", "state"):
        return "the forward pass"
    if kind == "update" or (kind == "scalar" and name.startswith("learning_rate")):
        return "the optimizer"
    if kind == "scalar" and name == "loss":
        return "the loss"
    return "the weights" if kind == "weight" else "the backward pass"


def noun(name: str, other: str, kind: str) -> str:
    """The tensor as a message names it, such as "the gradient of 'bias'"."""
    names = repr(name) if name == other else f"{name!r} (in b, {other!r})"
    return names if is_data(name, kind) else _NOUNS[kind].format(names)


def factor_words(factor: float, batch_size: int | None = None) -> str:
    """Says that b is a times a factor, and points out a factor that is a whole number."""
    words = f"b is a times a constant factor, {factor:.4g}"
    larger = max(abs(factor), 1 / abs(factor))
    if factor > 0 and round(larger) > 1 and abs(larger / round(larger) - 1) < 0.005:
        what = "the batch size" if round(larger) == batch_size else "a whole number"
        which = "That" if factor > 1 else f"Its inverse, {round(larger)},"
        return f"{words}. {which} is {what}, as where one side takes a sum and the other a mean."
    return f"{words}."


def require_names(names: Mapping[str, str], own: Iterable[str], other: Iterable[str]) -> None:
    """Raise unless each key of `names=` is known to a, and each value to b."""
    for side, given, known in (("a", names, list(own)), ("b", names.values(), list(other))):
        for name in given:
            if name not in known:
                raise GradsightError(f"names=: {side} has no {name!r}. {nearest(name, known)}")
