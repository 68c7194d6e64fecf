"""The settings of layers and optimizers, and which of them differ between two sides."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradsight._core.facts import optimizer_key

AllFacts = Mapping[str, Mapping[str, Any]]

_MOST_SETTINGS = 4


def of_optimizer(facts: AllFacts, name: str, scalars: Mapping[str, float]) -> dict[str, Any]:
    """The optimizer's settings, with the step's learning rates and clip factor."""
    rates = {key: x for key, x in scalars.items() if key.startswith("learning_rate")}
    numbers = rates | {"clip_factor": scalars.get("clip_factor", 1.0)}
    rounded = {key: float(f"{value:.5g}") for key, value in numbers.items()}
    return {"optimizer": name} | rounded | of_layer(facts, optimizer_key(name))


def of_layer(facts: AllFacts, name: str) -> dict[str, Any]:
    """The settings of the layer that gave this tensor, which may be one call or part of it."""
    stems = name, name.rpartition(":")[0], name.partition("#")[0]
    return next(
        (dict(facts[x]["settings"]) for x in stems if x and "settings" in facts.get(x, ())), {}
    )


def differing(own: Mapping[str, Any], other: Mapping[str, Any], is_blamed: bool = True) -> str:
    """The settings that differ, as in "epsilon 1e-05 against 0.001".

    A padding of 1 and of "same" may or may not be equal. Such a difference of notation is listed
    only if `is_blamed`: the tensors that these settings made have parted.
    """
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


def note(pairs: Iterable[tuple[str, str]], own: AllFacts, other: AllFacts) -> list[str]:
    """A remark on the settings that differ between paired names, or an empty list.

    Some settings, such as a momentum, leave no trace in the steps that were compared.
    """
    places: dict[str, list[str]] = {}
    for name, partner in pairs:
        if text := differing(of_layer(own, name), of_layer(other, partner), is_blamed=False):
            places.setdefault(text, []).append(name.removeprefix(":optimizer:"))
    said = []
    for text, names in list(places.items())[:_MOST_SETTINGS]:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        said.append(f"{names[0]!r}{more}: {text}.")
    return [" ".join(["Settings that differ.", *said])] if said else []
