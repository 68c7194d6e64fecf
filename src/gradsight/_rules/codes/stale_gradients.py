"""stale-gradients: gradients that pile up from step to step."""

import math
from itertools import pairwise

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.tensors import Array
from ..evidence.run.motion import ALONG_WEIGHT, FEWEST, grid, layers, typical
from ..evidence.run.progress import progress
from ..evidence.step.case import ONE_STEP, l2_norm
from ..registry import CannotJudge, Case, Findings, History, Rule

RULE = Rule("stale-gradients", explains=["runaway"])

# A pile keeps all of the last gradient, up to rounding. Momentum of 0.999 loses twice this much.
_PILE_TOLERANCE = 5e-4

# No usual activation function has a slope above this, so one batch gives a bias no more.
_STEEPEST = 2.0


@RULE.on_step(60)
def in_step(case: Case) -> Findings:
    if case.ops.passes_left_out:
        raise CannotJudge("it takes all of the step's backward passes")
    if case.step(1) is None:
        raise CannotJudge(f"it takes consecutive steps, and {ONE_STEP}")
    names = [name for name in case.trained() if _piles_up(case, name)]
    if names:
        yield RULE.finding(
            "error",
            names[0],
            f"For {listing(names)} the optimizer is given each step's gradient plus those of all "
            "the steps before.",
            case.wording.zero_gradients,
        )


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
    factors = (1.0, l2_norm(seen[0][0]) / (l2_norm(seen[0][1]) or 1))
    return any(
        all(
            l2_norm(pile - last - factor * own)
            < _PILE_TOLERANCE * min(l2_norm(last), factor * l2_norm(own))
            for (last, _), (pile, own) in pairwise(seen)
        )
        for factor in factors
    )


@RULE.on_run(70)
def in_run(history: History) -> Findings:
    if len(history.steps) < FEWEST:
        raise CannotJudge(f"it takes {FEWEST} recorded steps")
    steps, left = history.scalar("leftover_gradient")
    steps = steps[left != 0]
    # Once is a warm-up pass or a resumed loop, and not a habit.
    if len(steps) >= max(FEWEST - 1, len(history.recorded) / 4):
        name, step = None, int(steps[0])
        evidence = (
            f"At {len(steps)} of {len(history.recorded)} recorded steps, backward added to "
            "gradients that the optimizer had already applied."
        )
    elif excess := _more_than_one_batch(history):
        name, step, times = excess
        evidence = (
            f"The gradient of {name!r} is {times:.3g} times the most that its step's batch could "
            "give, so it holds earlier steps' too."
        )
    else:
        return
    yield RULE.finding(
        "error",
        name,
        f"{evidence} {progress(history)}",
        history.wording.zero_gradients,
        step,
    )


def _more_than_one_batch(history: History) -> tuple[str, int, float] | None:
    """A bias's gradient is a sum of its layer's, which Cauchy-Schwarz bounds."""
    if history.facts.framework.sees_leftovers or history.description.world_size > 1:
        return None
    for layer in layers(history)[-1:]:
        stem = layer.partition(":")[0]
        own = [n for n in history.names("weight_grad") if history.weight(n).layer == stem]
        biases = [name for name in own if len(history.shape(name)) == 1]
        is_reused = f"{stem}#2" in history.description.kinds
        if len(biases) != 1 or is_reused or history.names("state"):
            return None
        norm, count = (grid(history, [layer], "activation_grad", c)[0] for c in ("norm", "count"))
        most = norm * np.sqrt(count / math.prod(history.shape(biases[0])))
        times = grid(history, biases, "weight_grad", "norm")[0] / most
        is_beyond = times > _STEEPEST
        # A penalty on the bias adds to its gradient too, but along the bias.
        is_penalty = typical(grid(history, biases, "weight_grad", "cosine")[0]) > ALONG_WEIGHT
        if not is_beyond[0] and is_beyond.mean() > 1 / 4 and not is_penalty:
            return biases[0], int(history.steps[is_beyond.argmax()]), typical(times[is_beyond])
    return None
