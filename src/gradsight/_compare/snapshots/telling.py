"""Puts the comparison of two steps into words."""

from typing import Any

import pandas as pd

from gradsight._core.errors import counted, listing
from gradsight._core.facts import TensorFacts, optimizer_key
from gradsight._core.tensors import OUTPUT, TARGET, WEIGHT_KINDS, Array, is_data
from .. import precision, result, settings, wording
from . import symptoms
from .pairing import Pairing
from .side import Side


def cause(pairing: Pairing, name: str, other_name: str, kind: str, a: Array, b: Array) -> list[str]:
    """What the numbers and the settings say of a difference."""
    own, other = pairing.a, pairing.b
    for label, alone in zip("ab", pairing.alone.values(), strict=True):
        if kind == "update" and name == other_name and name in alone:
            return [f"Only {label} trains such a weight. In the other it is frozen or missing."]
    said = [symptoms.describe(a, b, _axes(own, name, kind, a), _batch_size(own))]
    own_settings, other_settings = _settings(own, name, kind), _settings(other, other_name, kind)
    if differing := settings.differing(own_settings, other_settings):
        said.append(f"The settings differ: {differing}.")
    if not any(said) and own.bits != other.bits and kind not in ("weight", "scalar"):
        label, bits = ("a", own.bits) if own.bits < other.bits else ("b", other.bits)
        said.append(f"{label} computes in {precision.NAMES[bits]}, and may lose its accuracy here.")
    if kind in ("activation", "state") and (alone := pairing.alone[own] + pairing.alone[other]):
        said.append(f"These weights have no partner: {listing(alone)}.")
    return list(filter(None, said))


def agreement(table: pd.DataFrame) -> str:
    clear = (table["verdict"] != result.UNCLEAR).sum()
    pairs = f"all {clear}" if clear == len(table) else f"{clear} of the {len(table)}"
    how = "up to rounding" if table["error"].any() else "bit for bit"
    return f"No tensor parts. The two steps agree in {pairs} pairs, {how}."


def notes(pairing: Pairing, table: pd.DataFrame) -> list[str]:
    a, b = pairing.a, pairing.b
    owners = ((a.weight(x.own.name).layer, b.weight(x.other.name).layer) for x in pairing.weights)
    layers = [(own, other) for own, other in owners if own and other]
    layers += [(x.own[0], x.other[0]) for x in pairing.outputs]
    layers.append((optimizer_key(a.snapshot.optimizer), optimizer_key(b.snapshot.optimizer)))
    found = settings.note(dict.fromkeys(layers), a.snapshot.facts, b.snapshot.facts)
    if len(unclear := table[table["verdict"] == result.UNCLEAR]):
        worst = unclear.loc[unclear["error"].idxmax()]
        found.append(
            f"In {counted(len(unclear), 'pair')} rounding could hide even a factor of 2. The "
            f"largest error there is {worst.error:.2g}, in "
            f"{wording.noun(worst['name'], worst.other_name, worst.kind)}."
        )
    if doubled := [part.name for x in pairing.weights for part in (x.own, x.other) if part.addends]:
        found.append(
            f"One side trains {listing(dict.fromkeys(doubled), 2)} where the other has their "
            "sum. Each takes the whole step, so that the sum moves twice as fast."
        )
    return found


def _axes(side: Side, name: str, kind: str, values: Array) -> symptoms.Axes:
    if kind in WEIGHT_KINDS or not values.ndim:
        return symptoms.Axes()
    batch_axis = side.facts.of(name, TensorFacts).batch_axis
    if batch_axis is None and len(values) == _batch_size(side):
        batch_axis = 0
    return symptoms.Axes(batch_axis, side.snapshot.feature_axis(name) if values.ndim > 1 else None)


def _batch_size(side: Side) -> int | None:
    data = (side.tensors[key] for key in side.outputs if is_data(*key))
    return next((len(values) for values in data if values.ndim), None)


def _settings(side: Side, name: str, kind: str) -> dict[str, Any]:
    """The settings of the layer, the loss or the optimizer that made the tensor."""
    facts = side.snapshot.facts
    if kind == "update":
        return side.optimizer_settings
    if kind == "scalar" or (kind == "activation_grad" and OUTPUT in name):
        loss = facts.get(TARGET, {})
        return {key: loss[key] for key in ("loss_kind", "from_logits", "is_summed") if key in loss}
    if kind not in ("activation", "state"):
        return {}
    layer = side.layer(name)
    function = layer.then if layer.activation == "linear" and layer.then else layer.activation
    is_bare = layer.role == "activation" and side.fed_by(name)  # its partner may include a layer
    feeding = settings.of_layer(facts, side.fed_by(name)[0]) if is_bare else {}
    found = feeding | settings.of_layer(facts, name)
    if function:
        found["activation"] = function
    return found
