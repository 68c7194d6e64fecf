"""The words in which a parting is told, for snapshots and runs alike."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradsight._core.errors import GradsightError, nearest
from gradsight._core.facts import optimizer_key
from gradsight._core.tensors import INPUT, TARGET

AllFacts = Mapping[str, Mapping[str, Any]]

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
_MOST_SETTINGS = 4


def is_data(name: str, kind: str) -> bool:
    return kind == "activation" and (INPUT in name or name.startswith(TARGET))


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
    names = repr(name) if name == other else f"{name!r} (in b, {other!r})"
    return names if is_data(name, kind) else _NOUNS[kind].format(names)


def factor_words(factor: float, batch_size: int | None = None) -> str:
    words = f"b is a times a constant factor, {factor:.4g}"
    larger = max(abs(factor), 1 / abs(factor))
    if factor > 0 and round(larger) > 1 and abs(larger / round(larger) - 1) < 0.005:
        what = "the batch size" if round(larger) == batch_size else "a whole number"
        which = "That" if factor > 1 else f"Its inverse, {round(larger)},"
        return f"{words}. {which} is {what}, as where one side takes a sum and the other a mean."
    return f"{words}."


def optimizer_settings(facts: AllFacts, name: str, scalars: Mapping[str, float]) -> dict[str, Any]:
    """With the step's rates, and what clipping left of its gradient."""
    rates = {key: x for key, x in scalars.items() if key.startswith("learning_rate")}
    numbers = rates | {"clip_factor": scalars.get("clip_factor", 1.0)}
    rounded = {key: float(f"{value:.5g}") for key, value in numbers.items()}
    return {"optimizer": name} | rounded | settings(facts, optimizer_key(name))


def settings(facts: AllFacts, name: str) -> dict[str, Any]:
    """Of the layer that gave this tensor, or this call or part of its output."""
    stems = name, name.rpartition(":")[0], name.partition("#")[0]
    return next(
        (dict(facts[x]["settings"]) for x in stems if x and "settings" in facts.get(x, ())), {}
    )


def differing(own: Mapping[str, Any], other: Mapping[str, Any], is_blamed: bool = True) -> str:
    """As "epsilon 1e-05 against 0.001". A padding of 1 and of "same" may or may not be equal."""
    found = []
    for key in (key for key in own if key in other and key != "decay"):
        one, two = own[key], other[key]
        if key == "momentum" and "decay" in own and "decay" in other:
            if own["decay"] != other["decay"]:
                found.append(
                    f"momentum {one} against {two}, so that the running statistics keep "
                    f"{own['decay']} and {other['decay']} of themselves"
                )
        elif one != two and (one, two) not in ((0, "valid"), ("valid", 0)):
            is_notation = key == "axis" or isinstance(one, str) != isinstance(two, str)
            if is_blamed or not is_notation:
                found.append(f"{key} {one} against {two}")
    return "; ".join(found)


def settings_note(pairs: Iterable[tuple[str, str]], own: AllFacts, other: AllFacts) -> list[str]:
    """Some settings, such as a momentum, leave no trace in the steps that were compared."""
    places: dict[str, list[str]] = {}
    for name, partner in pairs:
        if text := differing(settings(own, name), settings(other, partner), is_blamed=False):
            places.setdefault(text, []).append(name.removeprefix(":optimizer:"))
    said = [
        f"{names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}."
        for text, names in list(places.items())[:_MOST_SETTINGS]
    ]
    return [" ".join(["Settings that differ.", *said])] if said else []


def require_names(names: Mapping[str, str], own: Iterable[str], other: Iterable[str]) -> None:
    for side, given, known in (("a", names, list(own)), ("b", names.values(), list(other))):
        for name in given:
            if name not in known:
                raise GradsightError(f"names=: {side} has no {name!r}. {nearest(name, known)}")
