"""wrong-direction: updates that climb the loss."""

from itertools import compress

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import TARGET, Array
from ..evidence.run.motion import FEWEST, OPENING, grid, typical
from ..evidence.run.progress import progress
from ..evidence.step.case import ONE_STEP, is_zero, l2_norm, span
from ..registry import CannotJudge, Case, Findings, History, Rule

RULE = Rule("wrong-direction", explains=["runaway"])

# The cosine of update and gradient from which a step climbs. Adam's sign-like steps have about 0.6
# in size, and less on sparse gradients; an unrelated direction has about 0.
_UPHILL = 0.1
# The cosine of update and weight below which the step is weight decay, which may climb.
_DECAY = -0.7
# Momentum of 0.9 that coasts uphill keeps at most 0.9**7 = 0.48 of its speed over eight steps.
_KEPT_SPEED = 0.5

# Momentum coasts uphill for a while, and where it swings, half of the time.
_MOSTLY = 0.85
# A negated loss has no floor. Similarities and overlaps, which are rightly negative, stop at -1.
_SUNK, _BOTTOMLESS = 5.0, 1e3


@RULE.on_step(50, caused_by=["wrong-gradient"])
def in_step(case: Case) -> Findings:
    # A step that moves nothing, as the first of a warm-up, tells nothing either way.
    suspects = [n for n in case.trained() if not is_zero(case.first, n, "weight_grad")]
    names, steps = case.lasting(
        suspects, lambda step, name: is_zero(step, name, "update") or _climbs(step, name)
    )
    speeds = {name: [_speed(s, name) for s in steps if _climbs(s, name)] for name in names}
    names = [name for name in names if len(speeds[name]) * 2 > len(steps)]
    names = [name for name in names if speeds[name][-1] > _KEPT_SPEED * speeds[name][0]]
    if not names:
        return
    if len(steps) == 1 and (case.first.step > 0 or len(names) * 2 <= len(suspects)):
        reason = f"{listing(names)} moved uphill, as momentum may for a while, and {ONE_STEP}"
        raise CannotJudge(reason)
    before, after = steps[0].loss, steps[-1].loss
    is_seen = len(steps) > 1 and before is not None and after is not None
    yield RULE.finding(
        "error",
        names[0],
        f"The update of {listing(names)} goes up the gradient, not down, {span(steps)}."
        + (f" The loss went from {before:.4g} to {after:.4g}." if is_seen else ""),
        "Subtract the gradient: look for a flipped sign in the update, in the gradients or in the "
        "learning rate. To maximise something, minimise its negative.",
    )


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
    return l2_norm(update) * _cosine(update, step[name, "weight_grad"])


def _cosine(one: Array, other: Array) -> float:
    lengths = l2_norm(one) * l2_norm(other)
    return float(np.vdot(one.astype(np.float64), other)) / lengths if lengths else 0.0


@RULE.on_run(30)
def in_run(history: History) -> Findings:
    names, went = history.names("update"), progress(history)
    along = grid(history, names, "update", "cosine")[:, :OPENING]
    known = np.isfinite(along).sum(axis=1)
    if not (known >= FEWEST).any():
        history.skip(RULE.code, f"it takes {FEWEST} steps with gradients and updates")
    # An update that is all weight decay has the opposite of the gradient's cosine with the weight.
    is_decay = abs(along + grid(history, names, "weight_grad", "cosine")[:, :OPENING]) < along / 2
    climbs = ((along > _UPHILL) & ~is_decay).sum(axis=1)
    # Momentum begins empty, so a fresh optimizer that works never begins with a climb.
    begins_down = (along[:, :1] < 0).any(axis=1)
    is_climbing = (known >= FEWEST) & (climbs >= _MOSTLY * known) & ~begins_down
    losses = went.curve.values
    if is_climbing.any():
        climbing = list(compress(names, is_climbing))
        yield RULE.finding(
            "error",
            climbing[0],
            f"The update of {listing(climbing)} goes up the gradient, not down: their cosine is "
            f"{typical(along[is_climbing].ravel()):+.2f}. {went}",
            "Subtract the gradient: look for a flipped sign in the update, in the gradients or in "
            f"the learning rate{history.wording.or_maximize}. To "
            "maximise something, minimise its negative.",
            int(history.steps[0]),
        )
    elif len(losses) >= FEWEST and losses.max() < 0 and not went.no_yardstick:
        has_targets = history.series(TARGET, "activation") is not None
        if losses.min() < (_SUNK if has_targets else _BOTTOMLESS) * min(went.first, -1):
            yield RULE.finding(
                "error",
                None,
                f"The loss is negative throughout and sank from {losses[0]:.4g} to "
                f"{losses.min():.4g}, as an error does that is being maximised.",
                "Check the loss's sign. A log-likelihood needs a minus, and an error needs none.",
                int(went.curve.steps[0]),
            )
