"""The first NaN or Inf of a run, and the tensor where it arose."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gradsight._core.findings import Finding
from gradsight._core.tensors import INPUT, KINDS, TARGET
from gradsight._diagnosis.history import History

_SOME = range(1, 2**62)
# Loss scaling halves its scale at each skip. After this many in a row, no scale would have helped.
_HOPELESS_SKIPS = 32
_COLUMNS = ["count", "nans", "infs"]
_FORWARD, _BACKWARD = ("activation", "state"), ("activation_grad", "state_grad", "weight_grad")

Row = dict[str, Any]


def is_in_data(finding: Finding) -> bool:
    return finding.code == "non-finite" and (finding.name or "").startswith((INPUT, TARGET))


def non_finite(history: History) -> Iterator[Finding]:
    steps, losses = history.scalar("loss")
    excused = _excused(history)
    bad_losses = np.setdiff1d(steps[~np.isfinite(losses)], excused).tolist()
    step = _first_recorded(history, excused)
    if step is None and not bad_losses:
        return
    began = min(bad_losses[:1] + ([] if step is None else [step]))
    tally = f" The loss is NaN or Inf at {len(bad_losses)} of {len(steps)} steps." * bool(
        bad_losses
    )
    row = None if step is None else _origin(history, step, step in bad_losses)
    if row is None or (row["kind"] not in _FORWARD and began in bad_losses and began == step):
        name = None if row is None else row["name"]
        message = "The loss is the first value that is NaN or Inf: no recorded layer's output is."
        fix = (
            "Look in the loss for a log, root or division at 0, and in the targets for NaN. Give "
            "the loss logits, not probabilities."
        )
        if row is not None and row["kind"] == "weight":
            message, fix = _describe(row), _fix(row)
    else:
        name, message, fix = row["name"], _describe(row), _fix(row)
    if step is not None and (step > began or _is_inherited(history, row)):
        message += f" That is at step {step}; it arose at a step whose tensors were not recorded."
        fix += " Watch with every=1 to see where it arises."
    call = history.by_framework("model, x, y", "train_step, *batch", "train_op, feed_dict=...")
    fix += f" gs.check({call}) on the failing batch names the op and its line."
    yield Finding("non-finite", "error", name, message + tally, fix, began)


def _excused(history: History) -> list[int]:
    """The steps that loss scaling skipped, unless it never recovers."""
    skipped = history.scalar("skipped").values > 0
    is_hopeless = len(skipped) >= _HOPELESS_SKIPS and skipped[-_HOPELESS_SKIPS:].all()
    endless = int(np.argmin(np.append(skipped[::-1], False))) if is_hopeless else 0
    return [int(step) for step in history.skipped[: len(history.skipped) - endless]]


def _first_recorded(history: History, excused: list[int]) -> int | None:
    # An Inf in a layer's output may be a mask. If it does harm, the gradients show that.
    searches: list[dict[str, Any]] = [
        {"nans": _SOME, "kind": KINDS},
        {"infs": _SOME, "kind": ["weight_grad", "update"]},
    ]
    firsts = []
    for wanted in searches:
        for table in history.reader.batches([], **wanted):
            if len(steps := np.setdiff1d(table["step"].to_numpy(), excused)):
                firsts.append(int(steps[0]))
                break
    return min(firsts, default=None)


def _origin(history: History, step: int, is_loss_bad: bool) -> Row | None:
    """The first in the order of computing: weights, forward, backward, updates."""
    table = history.reader.read([*_COLUMNS, "max"], kind=KINDS, step=[step])
    rows = table.filter((pc.field("nans") > 0) | (pc.field("infs") > 0)).to_pylist()
    places = {name: place for place, name in enumerate(history.description.names())}

    def turn(row: Row) -> tuple[int, int, int]:
        place, kind = places.get(row["name"], 0), row["kind"]
        if kind in _FORWARD:
            return (0 if row["name"].startswith((INPUT, TARGET)) else 2), place, 0
        if kind in _BACKWARD:
            owner = places.get(history.facts(row["name"]).get("layer", ""), place)
            return 3, -owner, _BACKWARD.index(kind)
        return (1 if kind == "weight" else 4), place, 0

    def is_mask(row: Row) -> bool:
        if row["kind"] not in _FORWARD or row["nans"]:
            return False
        series = history.series(row["name"], row["kind"])
        was_harmless = series is not None and series.infs[series.steps < step].any()
        return bool(was_harmless or not is_loss_bad)

    return min((row for row in rows if not is_mask(row)), key=turn, default=None)


def _is_inherited(history: History, row: Row | None) -> bool:
    return row is not None and row["kind"] == "weight" and row["step"] > history.recorded[0]


def _describe(row: Row) -> str:
    counts = [f"{row[c]} {word}" for c, word in (("nans", "NaN"), ("infs", "Inf")) if row[c]]
    way = "the forward pass" if row["kind"] in _FORWARD else "the backward pass"
    where = f", the first in {way}" * (row["kind"] in _FORWARD + _BACKWARD)
    return (
        f"The {row['kind']} of {row['name']!r} has {' and '.join(counts)} among its "
        f"{row['count']} values{where}."
    )


def _fix(row: Row) -> str:
    if row["name"].startswith((INPUT, TARGET)):
        return "Drop or fill missing values, and see that scaling does not divide by a spread of 0."
    if row["kind"] in _FORWARD:
        return "Look in and just before it for an overflow, or a log, root or division at 0."
    if row["kind"] in _BACKWARD:
        return (
            "Look just after it for a root, norm or power at 0, whose slope is infinite, or for a "
            "`where` that hides a NaN. Add a small epsilon inside."
        )
    if row["kind"] == "update":
        return (
            "Check the learning rate, and the optimizer's epsilon, which half precision may lose."
        )
    return "Look at the batch before it, and at how the weights were initialised or loaded."
