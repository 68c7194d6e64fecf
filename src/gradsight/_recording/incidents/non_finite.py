"""Where a step's NaN or Inf began, and in which examples."""

import math

import numpy as np

from gradsight._core.ops import Op, OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import TARGET, Array
from gradsight._rules.codes.non_finite import first_non_finite, origin_of
from .case import Suspect, Verdict
from .examples import Batch, Layout, in_words, input_or_target, non_finite_in
from .replay import Replay

_CLEAN = "Drop or fill in the missing and infinite values, and see that no scaling divides by 0."
_LOOK = "Look there for an overflow, or for a log, root or division at 0."
_IGNORED = -100  # the default `ignore_index`. Keras's `ignore_class` is commonly -1


def explain(suspect: Suspect, loss: float | None, has_peers: bool) -> Verdict:
    """Blame an op, a layer, the batch or its labels. With `has_peers`, perhaps another rank."""
    places = range(len(suspect.micro_batches))
    bad = [i for i in places if not math.isfinite(suspect.micro_batches[i].loss or 0)]
    found = Replay(obstacle="its backward pass was not seen")
    for place in bad[:1] or places:
        found = suspect.replay(place)
        if found.snapshot and not found.obstacle and first_non_finite(found.snapshot):
            return _blame_op(suspect, place, found, found.snapshot)
        if found.obstacle:
            break
    harmed = "the gradient" if math.isfinite(loss or 0) else "the loss"
    verdict = _blame_batch(suspect, found, harmed, only_nan=True) or _blame_labels(suspect, found)
    if verdict:
        return verdict
    opening = f"{harmed.capitalize()} is NaN or Inf."
    if has_peers and not bad:
        message = f"{opening} This rank's loss is finite, so another's batch may have brought it."
        return Verdict("non-finite", None, message, "Watch every rank.", found, is_elsewhere=True)
    if not found.obstacle:
        found.obstacle = "a replay gave the same loss, but a finite gradient"
    fix = "Run the step on the incident's batch under gs.check, which names the op."
    return _blame_batch(suspect, found, harmed) or Verdict("non-finite", None, opening, fix, found)


def _blame_op(suspect: Suspect, place: int, found: Replay, snapshot: Snapshot) -> Verdict:
    finding, layout = first_non_finite(snapshot), suspect.layouts[place]
    is_forward = not math.isfinite(snapshot.loss or 0)
    harmed, origin = "the loss" if is_forward else "the gradient", origin_of(snapshot)
    assert finding
    is_from_outside = origin is None or origin.role in ("input", "constant")
    if is_from_outside and (verdict := _blame_batch(suspect, found, harmed)):
        return verdict
    is_by_zero = (
        origin is None or origin.role in ("divide", "mean", "other") or "loss" in origin.role
    )
    if is_forward and is_by_zero and (verdict := _blame_labels(suspect, found, place)):
        verdict.source = finding.source
        return verdict
    if origin is None or snapshot.ops is None:
        return _blame_layer(suspect, place, found, snapshot, is_forward)
    verdict = Verdict("non-finite", finding.name, finding.message, finding.fix, found)
    if origin.role == "weight":
        verdict.message += " So the update before this step made it, unless it was loaded so."
        return verdict
    rows = (
        _rows_of_op(snapshot.ops, origin, layout, may_be_flattened=False)
        or _first_bad_layer(found, is_forward)[1]
        or _rows_of_op(snapshot.ops, origin, layout)
    )
    verdict.source = finding.source
    return _with_examples(verdict, suspect, suspect.numbered(place, rows))


def _rows_of_op(ops: OpGraph, op: Op, layout: Layout, may_be_flattened: bool = True) -> list[int]:
    for values in (ops.values[name] for name in op.outputs if name in ops.values):
        rows = layout.rows(values, may_be_flattened) if values.dtype.kind == "f" else None
        if rows is not None:
            return np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist()
    return []


def _first_bad_layer(found: Replay, is_forward: bool) -> tuple[str | None, list[int]]:
    kind = "activation" if is_forward else "activation_grad"
    keys = [key for key in found.norms if key[1] == kind and not key[0].startswith(TARGET)]
    for key in keys if is_forward else reversed(keys):
        if rows := non_finite_in(found.norms[key]):
            return key[0], rows
    return None, []


def _blame_layer(
    suspect: Suspect, place: int, found: Replay, snapshot: Snapshot, is_forward: bool
) -> Verdict:
    """Name the first weight or layer that is not finite, where no op is known."""
    for weight in snapshot.names("weight"):
        if not snapshot.summary(weight, "weight").moments.is_finite:
            message = (
                f"{weight!r} already holds NaN or Inf, so the update before this step made it."
            )
            return Verdict(
                "non-finite", weight, message, "Look at the optimizer's settings.", found
            )
    name, rows = _first_bad_layer(found, is_forward)
    if name is None:
        place_of = "in the loss" if is_forward else "in a weight's own gradient"
        message = f"No layer's output or gradient has the first NaN or Inf, so it arose {place_of}."
    elif is_forward:
        message = f"{name!r} is the first layer whose output holds NaN or Inf."
    else:
        message = f"The loss is finite. NaN or Inf arose in the backward pass, just after {name!r}."
    verdict = Verdict("non-finite", name, message, _LOOK, found)
    return _with_examples(verdict, suspect, suspect.numbered(place, rows))


def _blame_batch(
    suspect: Suspect, found: Replay, harmed: str, only_nan: bool = False
) -> Verdict | None:
    """Name the batch's array that holds NaN. An Inf may be a mask, so it is tried second."""
    tests: dict[str, np.ufunc] = {"NaN": np.isnan}
    if not only_nan:
        tests["Inf"] = np.isinf
    for word, test in tests.items():
        for name in dict.fromkeys(name for batch in suspect.batches for name in batch):
            count, examples = 0, []
            for place, batch in enumerate(suspect.batches):
                if name in batch and batch[name].dtype.kind == "f":
                    count += int((marks := test(batch[name])).sum())
                    examples += suspect.numbered(place, _marked(suspect.layouts[place], marks))
            if count:
                message = f"The batch brought it: {name} holds {count} {word}. It reaches {harmed}."
                verdict = Verdict("non-finite", input_or_target(name), message, _CLEAN, found)
                return _with_examples(verdict, suspect, examples)
    return None


def _blame_labels(suspect: Suspect, found: Replay, only: int | None = None) -> Verdict | None:
    """Name the examples whose labels are all ignored. `only` picks one micro-batch."""
    examples = []
    for place, batch in enumerate(suspect.batches):
        if only in (None, place) and not math.isfinite(suspect.micro_batches[place].loss or 0):
            examples += suspect.numbered(place, _unlabelled(batch, suspect.layouts[place]))
    if not examples:
        return None
    message = "A row of labels is all ignore_index, so its loss is a mean over no element: 0 / 0."
    fix = "Drop such examples, or sum the loss and divide by a count of at least 1."
    return _with_examples(Verdict("non-finite", TARGET, message, fix, found), suspect, examples)


def _unlabelled(batch: Batch, layout: Layout) -> list[int]:
    labels = (x for x in list(batch.values())[1:] if x.dtype.kind == "i")  # a model may take them
    for rows in (each for each in map(layout.rows, labels) if each is not None):
        # A language model's first label is never predicted.
        ignored = np.isin(rows[:, 1:] if rows.shape[1] > 2 else rows, (_IGNORED, -1))
        if ignored.all(axis=1).any():
            return np.flatnonzero(ignored.all(axis=1)).tolist()
    return []


def _marked(layout: Layout, marks: Array) -> list[int]:
    rows = layout.rows(marks)
    return [] if rows is None else np.flatnonzero(rows.any(axis=1)).tolist()


def _with_examples(verdict: Verdict, suspect: Suspect, examples: list[int]) -> Verdict:
    if len(examples) == suspect.size > 1:
        verdict.message += " Every example has it."
    elif examples:
        verdict.examples = examples
        verdict.message += f" It begins in {in_words(examples)} of {suspect.size}."
    return verdict
