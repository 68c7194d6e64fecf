"""Whether a model's output, its loss and its targets fit together, judged from plain numbers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradsight._core.facts import Loss
from gradsight._core.findings import Severity
from gradsight._core.framework import Wording
from .spread import Spread

# Noise, or scaling by another split's range, puts a few targets just out of reach. That does no
# harm until the part out of reach is this much of the targets' whole span.
OUT_OF_REACH = 0.1
# Rounding in half precision leaves a distribution this far from adding up to 1.
ROUNDING = 0.02

RANGES = {
    "sigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "relu": (0.0, math.inf),
    "softplus": (0.0, math.inf),
}
_SCALED_LABELS = (
    "Do not scale the labels along with the inputs: give the loss the class numbers as they are. "
    "If they are soft labels, use a categorical loss."
)
_SQUASHES = {"binary": "sigmoid", "categorical": "softmax", "sparse": "softmax"}


@dataclass(frozen=True)
class Head:
    """Where a prediction meets its target. None stands for what is not known."""

    loss: Loss
    activation: str | None  # the last one, or "linear"
    units: int | None = None
    from_logits: bool = False  # the loss is told that it gets logits
    is_bypassed: bool = False  # the loss reaches behind the activation for logits, as Keras's do
    is_swapped: bool = False  # the prediction stands where the labels belong
    prediction: Spread | None = None
    target: Spread | None = None
    target_sum: float = math.nan  # over the units, of the example where that is largest
    is_one_hot: bool = False


class Verdict(NamedTuple):
    message: str
    fix: str
    severity: Severity = "error"
    may_harm: bool = False  # a note, unless a run shows that it did


def judge_head(head: Head, wording: Wording) -> Verdict | None:
    """The head's most basic fault, if it has one."""
    if head.is_swapped:
        return Verdict(
            "The cross-entropy is given the model's output as labels, and the labels as logits.",
            "Swap the two arguments.",
        )
    if verdict := _one_unit(head):
        return verdict
    if head.loss == "likelihood":
        return _no_logarithm(head)
    if head.loss == "distance":
        return _out_of_reach(head)
    return _wrong_scale(head, wording.logit_loss) or _wrong_labels(head) or _oddity(head)


def _one_unit(head: Head) -> Verdict | None:
    if head.units != 1 or "softmax" not in (head.activation, _SQUASHES.get(head.loss)):
        return None
    fix = (
        "For two classes use one unit, a sigmoid and binary cross-entropy. Otherwise give each "
        "class a unit, or take the softmax along the axis that holds the choices."
    )
    target = head.target
    if head.loss == "distance" and target and (target.has_fractions or target.high > 1):
        fix = "Remove the softmax: a regression's last layer needs no activation."
    return Verdict(
        "A softmax over one unit is always 1, whatever the input."
        if head.activation == "softmax"
        else "A softmax is taken over this one unit, so it is always 1, whatever the input.",
        fix,
    )


def _no_logarithm(head: Head) -> Verdict | None:
    if head.activation is None:
        return None
    return Verdict(
        f"The loss takes log-probabilities, but gets {head.activation} outputs.",
        "End the model with log_softmax, or with no activation and CrossEntropyLoss.",
    )


def _out_of_reach(head: Head) -> Verdict | None:
    if head.activation not in RANGES or head.target is None:
        return None
    reach, target = Spread(*RANGES[head.activation]), head.target
    beyond = max(reach.low - target.low, target.high - reach.high)
    rounding = ROUNDING if reach.high == 1 else 0
    if beyond > max(rounding, OUT_OF_REACH * (target.high - target.low)):
        return Verdict(
            f"The targets run {target}, but a {head.activation} only gives values {reach}.",
            f"Remove the last {head.activation}, or scale the targets into its range. For class "
            "numbers, use a cross-entropy.",
        )
    return _not_a_distribution(head) if head.activation == "softmax" else None


def _wrong_scale(head: Head, logit_loss: str) -> Verdict | None:
    """Logits where probabilities belong, or the reverse."""
    last, squash = head.activation, _SQUASHES[head.loss]
    if head.is_bypassed:
        return None
    if head.from_logits:
        if last in ("softmax", "sigmoid", "tanh") or (last in RANGES and squash == "sigmoid"):
            what = f"The {last} is applied twice" if last == squash else f"A {last} is applied"
            return Verdict(
                f"{what}: its output is taken for logits, and goes through a {squash}. Logits "
                f"{Spread(*RANGES[last])} can never give a confident answer for every class.",
                f"Remove the first {last}, and hand the raw scores to {logit_loss}.",
            )
        return None
    # Scores above 1 are sound where they are divided by their sum, as over classes.
    span = head.prediction
    is_outside = span and not _is_probability(span) and (head.loss == "binary" or span.low < 0)
    if last in ("linear", "relu", "tanh") or is_outside:
        seen = f", here {head.prediction}" if head.prediction else ""
        return Verdict(
            f"The loss takes probabilities, but gets {last or 'other'} outputs{seen}. Outside "
            "0 to 1 they are clipped and pass no gradient, or their logarithm is NaN.",
            f"End the model with a {squash}, or with no activation and {logit_loss}.",
        )
    return None


def _wrong_labels(head: Head) -> Verdict | None:
    if (target := head.target) is None:
        return None
    if head.loss == "sparse":
        if target.has_fractions:
            return Verdict(
                f"The loss takes class numbers, but the targets are fractions {target}, which "
                "are cut to whole numbers.",
                _SCALED_LABELS
                if target.low >= 0 and target.high < 1 and (head.units or 2) > 1
                else "For quantities use a squared error, and for soft labels a categorical loss.",
            )
        if head.units and target.high >= head.units:
            return Verdict(
                f"The labels run {target}, but {head.units} units stand for 0 to {head.units - 1}.",
                "Number the classes from 0, and give each a unit.",
            )
        return None
    if not _is_probability(target):
        return Verdict(
            f"A {head.loss} cross-entropy needs targets from 0 to 1, but these run {target}, so "
            "its minimum is not at the right answer.",
            "Code two classes as 0 and 1. For more, use a unit for each and a sparse "
            "cross-entropy. For quantities, scale them, or use a squared error.",
        )
    is_shared_out = head.loss == "categorical" or head.activation == "softmax"
    return _not_a_distribution(head) if is_shared_out else None


def _is_probability(values: Spread) -> bool:
    return values.low >= -ROUNDING and values.high <= 1 + ROUNDING


def _not_a_distribution(head: Head) -> Verdict | None:
    if not head.target_sum > 1 + OUT_OF_REACH:
        return None
    return Verdict(
        f"A softmax adds up to 1, but one example's targets add up to {head.target_sum:.3g}.",
        "Where several labels can hold at once, use sigmoids and binary cross-entropy.",
    )


def _oddity(head: Head) -> Verdict | None:
    """What trains, though it is seldom meant."""
    last, squash = head.activation, _SQUASHES[head.loss]
    if head.loss == "binary" and head.is_one_hot and (head.units or 0) > 2:
        return Verdict(
            f"Each example has just one of {head.units} classes, but a binary cross-entropy scores "
            "each class by itself. Most of that loss can be shed by answering no to all of them.",
            "Use a softmax over the classes, with a categorical cross-entropy.",
            "note",
            may_harm=True,
        )
    if head.is_bypassed and last != squash:
        return Verdict(
            f"The model ends in a {last}, but the loss trains its logits for a {squash}, so the "
            "outputs are not the probabilities that were fitted.",
            "Pair a softmax with a categorical cross-entropy, and a sigmoid with a binary one.",
            "note",
        )
    if head.is_bypassed and head.from_logits:
        return Verdict(
            f"The loss is told from_logits=True, but the model ends in a {last}. Keras finds the "
            "logits behind it, until any other op comes between the two.",
            f"Remove from_logits=True, or the {last}.",
            "note",
        )
    if head.from_logits and last == "relu":
        return Verdict(
            "The logits go through a relu, so a class whose score is negative gets no gradient.",
            "Remove the last relu.",
            "note",
            may_harm=True,
        )
    return None
