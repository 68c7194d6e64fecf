"""Groups a run's tensors into layers, and puts those in forward order."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradsight._core.tensors import STATE_KINDS, WEIGHT_KINDS
from .description import Description


@dataclass
class Members:
    """What belongs to one layer. A gate is only a part of a weight, and is left out."""

    weights: list[str]
    series: list[tuple[str, str]]  # the name and kind of each tensor, its output first
    gates: list[tuple[str, str]] = field(default_factory=list)


def layers(description: Description) -> dict[str, Members]:
    """In forward order. A state such as `lstm:c` is a member of `lstm`, and no layer itself."""
    homes = {}
    found: dict[str, Members] = defaultdict(lambda: Members([], []))
    for name, kinds in description.kinds.items():
        for kind in kinds:
            if kind in WEIGHT_KINDS:
                home = homes[name] = layer_of(name, description)
                if is_gate(name, kind, description):
                    found[home].gates.append((name, kind))
                    continue
                if name not in found[home].weights:
                    found[home].weights.append(name)
            elif kind in STATE_KINDS and whole(name) in description.kinds:
                home = whole(name)
            else:
                home = name
            found[home].series.append((name, kind))
    for members in found.values():
        members.series.sort(key=lambda series: series[1] in WEIGHT_KINDS)
    return {name: found[name] for name in forward_order(description, homes) if name in found}


def homes_of(known: Mapping[str, Members]) -> Callable[[str | None], str | None]:
    """Gives the layer that a tensor belongs to, or that has the name itself."""
    homes = {name: layer for layer, members in known.items() for name, _ in members.series}
    homes |= {layer: layer for layer in known}
    return lambda name: homes.get(name or "") or homes.get(whole(name or ""))


def whole(name: str) -> str:
    """What `lstm:c` or `kernel:forget` is a part of; "" for a name that is no part."""
    return name.rpartition(":")[0]


def is_gate(weight: str, kind: str, description: Description) -> bool:
    """Whether its elements are also counted with a whole weight."""
    return kind in description.kinds.get(whole(weight), ())


def fact(name: str, key: str, description: Description) -> Any:
    """A part has the facts of the whole, unless it has its own."""
    facts = description.facts
    return (facts.get(whole(name) or name, {}) | facts.get(name, {})).get(key)


def layer_of(weight: str, description: Description) -> str:
    return fact(weight, "layer", description) or weight.rpartition("/")[0] or weight


def forward_order(description: Description, homes: dict[str, str]) -> list[str]:
    """A layer stands where its output does. One with weights alone precedes what is inside it."""
    places = {name: float(place) for place, name in enumerate(description.kinds)}
    outputs = {
        name: places[name]
        for name, kinds in description.kinds.items()
        if not set(kinds) <= set(WEIGHT_KINDS)
    }
    order = dict(outputs)
    for weight, home in homes.items():
        if home not in order:
            parts = (f"{home}/", f"{home}:")
            inside = (place - 0.5 for name, place in outputs.items() if name.startswith(parts))
            order[home] = next(inside, places.get(weight, math.inf))
    return sorted(order, key=order.__getitem__)
