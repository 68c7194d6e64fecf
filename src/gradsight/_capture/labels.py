"""Measures of a loss's class numbers: how common each is, and where the input has them too."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gradsight._core.facts import LossFacts
from gradsight._core.measures import Measure, Measures, Reading
from gradsight._core.tensors import Array
from .events import BackwardPass

MOST_IDS = 2**20  # in a tensor that is kept for this
_MOST_CLASSES = 1024  # that are counted. A few batches say little of more
_FEWEST_LABELS = 16  # that show a shift
_MOST_INPUTS = 8
_SHIFTS = 0, 1, 2


def readings_of(backward: BackwardPass) -> Iterator[Reading]:
    calls = [call for forward in backward.forwards for call in forward.calls]
    inputs = [call.ids for call in calls if call.ids and not isinstance(call.facts, LossFacts)]
    for call in calls:
        if call.ids and isinstance(call.facts, LossFacts):
            yield call.layer, partial(_measure, call.ids, call.facts.classes, inputs[:_MOST_INPUTS])


def _measure(
    read_labels: Callable[[], Array], classes: int | None, inputs: Sequence[Callable[[], Array]]
) -> Measures:
    """`inputs` give the ids that embeddings looked up."""
    labels, found = read_labels(), dict[Measure, Array]()
    if classes and classes <= _MOST_CLASSES:
        valid = labels[(labels >= 0) & (labels < classes)]
        found["class_counts"] = np.bincount(valid.astype(int), minlength=classes)
    if shares := [each for read in inputs for each in _shifts(labels, read())]:
        found["shifts"] = np.max(shares, axis=0)
    return found


def _shifts(labels: Array, ids: Array) -> Iterator[list[float]]:
    """The "shifts" measure under each layout of the labels that fits the ids.

    Time may come first, and the labels may lack the last position.
    """
    for axis in (0, 1):
        for length in (ids.shape[axis], ids.shape[axis] - 1):
            if length > len(_SHIFTS) and labels.size == length * ids.shape[1 - axis]:
                wanted = labels.reshape(length, -1) if axis == 0 else labels.reshape(-1, length).T
                given = np.moveaxis(ids, axis, 0)
                shares = [_share_equal(wanted, given[shift:]) for shift in _SHIFTS]
                with_prompt = float((wanted[0] < 0).mean()) if max(shares) > 1 / 2 else 0.0
                yield [*shares, with_prompt]


def _share_equal(labels: Array, ids: Array) -> float:
    labels, ids = labels[: len(ids)], ids[: len(labels)]
    counted = labels >= 0
    return float((labels == ids)[counted].mean()) if counted.sum() >= _FEWEST_LABELS else 0.0
