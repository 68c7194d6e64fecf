"""What the optimizer makes of a gradient: nothing, a climb, or a growing pile."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.persistence import is_zero, lasting, span, trained
from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array

# At a working rate, a step that rounding swallows shows a tiny gradient, not a broken update.
_LEAST_WORKING_RATE = 1e-7
# The cosine of update and gradient from which a step climbs. Adam's sign-like steps have about 0.6
# in size, and less on sparse gradients; an unrelated direction has about 0.
_UPHILL = 0.1
# The cosine of update and weight below which the step is weight decay, which may climb.
_DECAY = -0.7
# Momentum of 0.9 that coasts uphill keeps at most 0.9**7 = 0.48 of its speed over eight steps.
_KEPT_SPEED = 0.5
# A pile keeps all of the last gradient, up to rounding. Momentum of 0.999 loses twice this much.
_PILE_TOLERANCE = 5e-4

_ONE_STEP = "the step cannot be run again"


def never_moving(case: Case) -> Iterator[Finding]:
    first, weights = case.first, case.ops.weights
    suspects = [
        name
        for name in trained(case)
        if is_zero(first, name, "update")
        and not weights[name].is_restricted
        and not _is_lost_to_rounding(first, name)
    ]
    names, steps = lasting(case, suspects, lambda step, name: is_zero(step, name, "update"))
    if not names:
        return
    rate, last_rate = (step.scalars.get("learning_rate") for step in (first, steps[-1]))
    if rate is not None and last_rate is not None and last_rate > rate:
        case.skip("not-updated", f"{listing(names)} did not move yet, while the rate warms up")
    elif len(steps) == 1 and all(is_zero(first, name, "update") for name in trained(case)):
        case.skip("not-updated", f"nothing moved, as at the start of a warm-up, and {_ONE_STEP}")
    else:
        is_rate = rate is not None and abs(rate) < _LEAST_WORKING_RATE
        yield Finding(
            "not-updated",
            "error",
            names[0],
            f"{listing(names)} had a gradient, yet stayed the same {span(steps)}."
            + ("" if rate is None else f" The learning rate is {rate:.3g}."),
            "Raise the learning rate."
            if is_rate
            else "Look for a mask, a clip, a constraint or a rate of 0 between the gradient and "
            "the update. If that is meant, name the weights in frozen=.",
        )


def wrong_direction(case: Case) -> Iterator[Finding]:
    # A step that moves nothing, as the first of a warm-up, tells nothing either way.
    suspects = [n for n in trained(case) if not is_zero(case.first, n, "weight_grad")]
    names, steps = lasting(
        case, suspects, lambda step, name: is_zero(step, name, "update") or _climbs(step, name)
    )
    speeds = {name: [_speed(s, name) for s in steps if _climbs(s, name)] for name in names}
    names = [name for name in names if len(speeds[name]) * 2 > len(steps)]
    names = [name for name in names if speeds[name][-1] > _KEPT_SPEED * speeds[name][0]]
    if not names:
        return
    if len(steps) == 1 and (case.first.step > 0 or len(names) * 2 <= len(suspects)):
        reason = f"{listing(names)} moved uphill, as momentum may for a while, and {_ONE_STEP}"
        case.skip("wrong-direction", reason)
        return
    before, after = steps[0].loss, steps[-1].loss
    is_seen = len(steps) > 1 and before is not None and after is not None
    yield Finding(
        "wrong-direction",
        "error",
        names[0],
        f"The update of {listing(names)} goes up the gradient, not down, {span(steps)}."
        + (f" The loss went from {before:.4g} to {after:.4g}." if is_seen else ""),
        "Subtract the gradient: look for a flipped sign in the update, in the gradients or in the "
        "learning rate. To maximise something, minimise its negative.",
    )


def stale_gradients(case: Case) -> Iterator[Finding]:
    if case.step(1) is None:
        case.skip("stale-gradients", f"it takes consecutive steps, and {_ONE_STEP}")
        return
    names = [name for name in trained(case) if _piles_up(case, name)]
    if names:
        yield Finding(
            "stale-gradients",
            "error",
            names[0],
            f"For {listing(names)} the optimizer is given each step's gradient plus those of all "
            "the steps before.",
            "Call optimizer.zero_grad() before each backward pass."
            if case.framework == "torch"
            else "Set the accumulated gradients to zero after each update.",
        )


def _is_lost_to_rounding(step: Snapshot, name: str) -> bool:
    weight, gradient = step[name, "weight"], step[name, "weight_grad"]
    rate = abs(step.scalars.get("learning_rate", 1e-3))
    rate = rate if rate >= _LEAST_WORKING_RATE else 1
    return bool((rate * np.abs(gradient) <= np.spacing(np.abs(weight))).all())


def _climbs(step: Snapshot, name: str) -> bool:
    if (name, "update") not in step or (name, "weight_grad") not in step:
        return False
    update = step[name, "update"]
    along = _cosine(update, step[name, "weight_grad"])
    is_decay = update.size > 1 and _cosine(update, step[name, "weight"]) < min(_DECAY, -along)
    return along > _UPHILL and not is_decay


def _speed(step: Snapshot, name: str) -> float:
    """How far the update goes along the gradient."""
    update = step[name, "update"]
    return _norm(update) * _cosine(update, step[name, "weight_grad"])


def _piles_up(case: Case, name: str) -> bool:
    """Whether each applied gradient is the last one plus the step's own, twice in a row."""
    seen: list[tuple[Array, Array]] = []
    for later in range(3):
        step = case.step(later)
        if step is None or step.ops is None or name not in step.ops.weights:
            return False
        ops = step.ops
        applied, own = ops.add_up(ops.weights[name].applied, name, ops.values), ops.gradient(name)
        if applied is None or own is None:
            return False
        seen.append((applied.astype(np.float64), own.astype(np.float64)))
    # The pile may be of scaled gradients. If it began empty, its first entry shows the factor.
    factors = (1.0, _norm(seen[0][0]) / (_norm(seen[0][1]) or 1))
    return any(
        all(
            _norm(pile - last - factor * own)
            < _PILE_TOLERANCE * min(_norm(last), factor * _norm(own))
            for (last, _), (pile, own) in pairwise(seen)
        )
        for factor in factors
    )


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64, copy=False).ravel()))


def _cosine(one: Array, other: Array) -> float:
    lengths = _norm(one) * _norm(other)
    return float(np.vdot(one.astype(np.float64), other)) / lengths if lengths else 0.0
