"""not-updated: weights that have a gradient, and never move."""

import math
from collections import defaultdict

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.facts import Facts, WeightFacts
from gradsight._core.snapshot import Snapshot
from ..evidence.run.history import STEPS_TO_WAKE
from ..evidence.run.motion import LEAST_WORKING_RATE
from ..evidence.step.case import IF_MEANT, ONE_STEP, is_zero, span
from ..evidence.step.routes import custom_gradient_after, mention, receivers
from ..registry import CannotJudge, Case, Findings, History, Rule, Severity

RULE = Rule(
    "not-updated",
    explains=["fading"],
    without_loss="weights that the optimizer was not given cannot be told",
)

# float32 loses an update below this share of the weight. Then the gradient or the rate is too
# small, which other rules report.
_ROUNDING = 1e-7
_USUAL_RATE = 1e-3  # where none is recorded
_PARTS = ("", ":logits", ":0")  # where a layer's gradient may be recorded


@RULE.on_step(90)
def left_out(case: Case) -> Findings:
    """The loss has a gradient for the weight, but the optimizer does not hold it."""
    ops = case.ops
    reached, expected = receivers(ops, ops.losses), set(case.expected_to_train())
    groups: dict[Severity, list[str]] = defaultdict(list)
    for name in case.not_excused():
        if name in reached and not ops.weights[name].is_held:
            groups["error" if name in expected else "note"].append(name)
    for severity, names in groups.items():
        # A graph does not show whether a weight was left out, or was dropped for its None.
        custom = custom_gradient_after(ops, names[0])
        doubt = f" Or the custom gradient of {mention(custom)} returns None." if custom else ""
        yield RULE.finding(
            "note" if case.mirror_the_trained(names) else severity,
            names[0],
            f"The loss has a gradient for {listing(names)}, which the optimizer does not hold."
            + doubt,
            "Give the optimizer every trainable variable, listed after the model is built. "
            + IF_MEANT,
            source=ops.producers[names[0]].source,
        )


@RULE.on_step(91)
def never_moving(case: Case) -> Findings:
    first, weights = case.first, case.ops.weights
    suspects = [
        name
        for name in case.trained_and_kept()
        if is_zero(first, name, "update")
        and not weights[name].is_restricted
        and not _is_lost_to_rounding(first, name)
        and not _is_coarse(case.facts, name, first.scalars.get("learning_rate"))
    ]
    names, steps = case.lasting(suspects, lambda step, name: is_zero(step, name, "update"))
    if not names:
        return
    rate, last_rate = (step.scalars.get("learning_rate") for step in (first, steps[-1]))
    if rate is not None and last_rate is not None and last_rate > rate:
        raise CannotJudge(f"{listing(names)} did not move yet, while the rate warms up")
    if len(steps) == 1 and all(is_zero(first, name, "update") for name in case.trained()):
        raise CannotJudge(f"nothing moved, as at the start of a warm-up, and {ONE_STEP}")
    message = f"{listing(names)} had a gradient, yet stayed the same {span(steps)}."
    fix = "Look for a mask, a clip, a constraint or a rate of 0 between the gradient and the update"
    fix = f"{fix}. {IF_MEANT}"
    if rate is not None:
        message += f" The learning rate is {rate:.3g}."
        fix = "Raise the learning rate." if abs(rate) < LEAST_WORKING_RATE else fix
    yield RULE.finding("error", names[0], message, fix)


def _is_coarse(facts: Facts, name: str, rate: float | None) -> bool:
    """Whether half precision may swallow its updates, which is `updates-rounded-away`."""
    return bool(facts.of(name, WeightFacts).half_precision) and rate != 0


def _is_lost_to_rounding(step: Snapshot, name: str) -> bool:
    weight, gradient = step[name, "weight"], step[name, "weight_grad"]
    rate = abs(step.scalars.get("learning_rate", _USUAL_RATE))
    # At a working rate, a step that rounding swallows shows a tiny gradient, not a broken update.
    rate = rate if rate >= LEAST_WORKING_RATE else 1
    return bool((rate * np.abs(gradient) <= np.spacing(np.abs(weight))).all())


@RULE.on_run(60)
def in_run(history: History) -> Findings:
    if len(history.steps) < STEPS_TO_WAKE:
        raise CannotJudge(f"needs {STEPS_TO_WAKE} recorded steps")
    if unheld := _unheld(history):
        message = (
            f"No optimizer holds {listing(unheld)}, so they never move, though they are trainable."
        )
        fix, step = history.wording.hand_over_weights, int(history.steps[0])
        if not _is_backbone(history, unheld):
            yield RULE.finding("error", unheld[0], message, fix, step)
            return
        message += " They look trained already, so this may be meant."
        yield RULE.finding("note", unheld[0], message, fix, step)
    rates = history.scalar("learning_rate").values
    rate = float(rates.max()) if len(rates) else _USUAL_RATE
    still = [
        n for n in history.trained_in_full() if n not in unheld and _is_still(history, n, rate)
    ]
    if not still:
        return
    gradient, update = (history[still[0], kind] for kind in ("weight_grad", "update"))
    if update.norm.any():
        cause = "Each update is undone before the next step."
        fix = "Move whatever initialises, loads or assigns the weights out of the training loop."
    elif rate == 0:
        cause = "The learning rate is 0."
        fix = "Set a rate above 0. If a schedule gives it, see that the schedule advances."
    else:
        cause = "Every update is exactly 0."
        fix = (
            "Look for a learning rate of 0 in their group, or for gradients that are zeroed or "
            "clipped to nothing before the step."
        )
    yield RULE.finding(
        "error",
        still[0],
        f"{listing(still)} get a gradient, the first with a median norm of "
        f"{np.median(gradient.norm):.3g}, but are the same at step {update.steps[-1]} as at step "
        f"{update.steps[0]}. {cause}",
        fix,
        int(update.steps[0]),
    )


@RULE.on_run(61)
def from_a_step(history: History) -> Findings:
    """Weights that moved at first, and stopped while others go on."""
    last_moves = {name: _last_move(history, name) for name in history.trained_in_full()}
    if not (stopped := [n for n, step in last_moves.items() if _has_stopped(history, n, step)]):
        return
    first, steps = stopped[0], history[stopped[0], "update"].steps
    step = int(steps[steps > last_moves[first]][0])
    if not any(last >= steps[-STEPS_TO_WAKE] for last in last_moves.values()):
        return  # all has stopped, as when the rate runs out
    message = (
        f"{listing(stopped)} moved until step {last_moves[first]}. From step {step} on they get a "
        "gradient, and stay the same."
    )
    if history.weight(first).held is False:
        message += " No optimizer holds them, as when a layer is replaced."
        yield RULE.finding("error", first, message, history.wording.hand_over_weights, step)
        return
    groups = (name for name in history.scalar_names if name.startswith("learning_rate"))
    is_meant = any(history.scalar(name).values[-1] < LEAST_WORKING_RATE for name in groups)
    fix = "Look at their group's learning rate, and at what happens to their gradients there."
    yield RULE.finding("note" if is_meant else "warning", first, message, fix, step)


def _last_move(history: History, name: str) -> int:
    update = history.series(name, "update")
    return int(update.steps[update.norm != 0].max(initial=-1)) if update else -1


def _has_stopped(history: History, name: str, last_move: int) -> bool:
    gradient, weight = history.series(name, "weight_grad"), history[name, "weight"]
    if last_move < 0 or gradient is None or history.weight(name).half_precision:
        return False
    before, since = (
        gradient.where(x) for x in (gradient.steps <= last_move, gradient.steps > last_move)
    )
    if len(since.steps) < STEPS_TO_WAKE or not weight.where(weight.steps > last_move).is_steady:
        return False
    # A gradient that dwindles as the model converges is lost to rounding in the end.
    update = history[name, "update"]
    was_brisk = update.rms[update.steps == last_move][0] > 100 * _ROUNDING * weight.rms[-1]
    return bool(
        was_brisk and np.median(since.norm) > np.median(before.norm[-STEPS_TO_WAKE:]) / 10 > 0
    )


def _unheld(history: History) -> list[str]:
    """The weights that the loss depends on and that no optimizer holds.

    Of some, the run has facts and no rows.
    """
    found = []
    for name in dict.fromkeys([*history.names("weight"), *history.facts.stored]):
        known = history.weight(name)
        if known.held is not False or known.restricted or known.cut_off:
            continue
        if (weight := history.series(name, "weight")) is not None:
            is_idle = history.has_gradient(name) and weight.is_steady
        elif name in history.description.kinds:
            is_idle = False  # another optimizer's steps have it
        else:
            layer = known.layer
            arriving = (history.series(f"{layer}{part}", "activation_grad") for part in _PARTS)
            is_idle = not layer or any(each and each.norm.any() for each in arriving)
        if is_idle:
            found.append(name)
    return found


def _is_backbone(history: History, unheld: list[str]) -> bool:
    """Whether they come before all that trains, and have left their initial values."""
    names = history.names("weight")
    if set(names[: len(unheld)]) != set(unheld):
        return False
    firsts = {name: history[name, "weight"].where(slice(1)) for name in unheld}
    # Biases start equal, except that PyTorch draws them and kernels within 1 / sqrt(inputs).
    has_biases = any(w.std[0] > 0 for name, w in firsts.items() if not history.is_kernel(name))
    return has_biases and any(
        weight.max[0] ** 2 * math.prod(history.shape(name)[1:]) > 1.01
        for name, weight in firsts.items()
        if history.is_kernel(name)
    )


def _is_still(history: History, name: str, rate: float) -> bool:
    weight = history[name, "weight"]
    gradient, update = history.series(name, "weight_grad"), history.series(name, "update")
    if not (gradient and update) or len(gradient.steps) < STEPS_TO_WAKE or not weight.is_steady:
        return False
    if not gradient.is_finite.all() or _is_coarse(history.facts, name, rate):
        return False
    visible = _ROUNDING * weight.rms[0]
    if update.norm.any():  # a constraint may hold a single number at its bound
        return bool(weight.std[0] > 0 and np.median(update.rms) > 10 * visible)
    return bool((rate or 1) * np.median(gradient.rms) > visible)
