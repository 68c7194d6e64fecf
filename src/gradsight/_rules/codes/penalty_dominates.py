"""penalty-dominates: regularisation that outweighs the data."""

from itertools import compress

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.tensors import Array
from ..evidence.run.motion import ALONG_WEIGHT, OPENING, grid, layers, matrices, nan_reduce, typical
from ..evidence.run.progress import FEWEST_STEPS, progress
from ..evidence.step.loss_terms import split_loss
from ..evidence.step.routes import in_order
from ..registry import CannotJudge, Case, Findings, History, Rule, Severity

RULE = Rule(
    "penalty-dominates",
    explains=["learning-rate-high", "stuck"],
    without_loss="it cannot be split into terms",
)

# The least ratio of penalty to data term, and the data term's greatest share of the gradient. Both
# must hold: weight decay on a large network is often the greater value, yet hardly steers a step.
_LIMITS: dict[Severity, tuple[float, float]] = {"error": (10, 0.02), "warning": (2, 0.2)}
# The length of the probe, relative to the weights. Float64 leaves ten digits at this length.
_PROBE = 1e-6

# Shares of the weights' first size. Learning alone leaves them as large as they were, or larger.
_SHRINKING, _WANING, _SHRUNK, _COLLAPSED = 0.9, 0.65, 0.4, 0.1
# The gradient at the output measures the error alone, with no penalty. Shares of its first size.
_UNFITTED, _FITTED = 0.7, 0.4
_FEWEST_ELEMENTS = 16  # among which a cosine of 0.7 is no accident


@RULE.on_step(130)
def in_step(case: Case) -> Findings:
    ops, step = case.ops, case.first
    terms = split_loss(ops)
    if not (terms.data and terms.penalties):
        return
    values = case.float64.evaluate(terms.penalties, {})
    without = {name: np.zeros_like(values[name]) for name in terms.penalties}

    def loss(given: dict[str, Array]) -> float:
        found = case.float64.evaluate(ops.losses, given)
        return sum(float(found[name].sum()) for name in ops.losses) / ops.loss_scale

    data = loss(without)
    penalty = loss({}) - data
    if not penalty > _LIMITS["warning"][0] * abs(data):
        return
    names = [name for name in step.names("weight_grad") if name in ops.weights]
    weights = {name: step[name, "weight"].astype(np.float64) for name in names}
    slopes = {name: step[name, "weight_grad"].astype(np.float64) for name in names}
    if not (steepness := _joint_norm(slopes)):
        return
    length = _PROBE * _joint_norm(weights) / steepness
    up, down = ({n: weights[n] + s * slopes[n] for n in names} for s in (length, -length))
    share = (loss(up | without) - loss(down | without)) / (loss(up) - loss(down))
    for severity, (ratio, most) in _LIMITS.items():
        if penalty > ratio * abs(data) and abs(share) < most:
            inside = set(ops.upstream(terms.penalties))
            op = in_order(ops, (ops.producers[name] for name in terms.penalties))[0]
            yield RULE.finding(
                severity,
                max((n for n in names if n in inside), key=lambda n: _joint_norm({n: slopes[n]})),
                f"Regularisation adds {penalty:.3g} to the loss, and the data {data:.3g}. The "
                f"data accounts for {abs(share):.1%} of the descent along the gradient, so "
                "training mostly shrinks the weights.",
                "Lower the regularisation factor. For L2, 1e-5 to 1e-3 is usual.",
                source=op.source,
            )
            return


def _joint_norm(arrays: dict[str, Array]) -> float:
    return float(np.sqrt(sum(np.vdot(each, each) for each in arrays.values())))


@RULE.on_run(100)
def in_run(history: History) -> Findings:
    names, went = matrices(history), progress(history)
    if went.outcome == "unknown" or not names or not len(history.steps):
        raise CannotJudge(f"it takes the weights and {FEWEST_STEPS} losses")
    sizes = grid(history, names, "weight", "norm")
    left = sizes[:, -1] / sizes[:, 0]
    along = nan_reduce(
        np.nanmedian, grid(history, names, "weight_grad", "cosine")[:, :OPENING], axis=1
    )
    is_pulled = (left < _SHRUNK) | ((left < _SHRINKING) & (along > ALONG_WEIGHT))
    if (left < _WANING).all():
        is_pulled[:] = True
    causes = [
        _cause(history, name, cosine, is_last=name == names[-1]) if it_is else None
        for name, cosine, it_is in zip(names, along, is_pulled, strict=True)
    ]
    is_pulled &= [cause is not None for cause in causes]
    # Where the inputs predict nothing, the data alone takes the last layer to 0.
    if not is_pulled[: max(len(names) - 1, 1)].any() or went.outcome == "diverged":
        return
    errors = nan_reduce(np.nanmax, grid(history, layers(history)[-1:], "activation_grad", "rms"))
    error_left = np.divide(typical(errors[-8:]), typical(errors[:3]))
    if not went.has_failed and not error_left > _FITTED:
        return
    worst = int(np.where(is_pulled, left, np.inf).argmin())
    is_crushed = (is_pulled.mean() >= 1 / 2 and left[worst] < _SHRUNK) or left[worst] < _COLLAPSED
    is_harmed = error_left > _UNFITTED and (is_crushed or along[worst] > ALONG_WEIGHT)
    # The loss falls as the penalty does, so it cannot show that nothing was learnt.
    has_failed = went.has_failed or (is_harmed and left.max() < _SHRUNK)
    severity: Severity = "error" if has_failed else "warning" if is_harmed else "note"
    if went.no_yardstick:
        severity = "note"
    pulled = list(compress(names, is_pulled))
    knob = history.wording.penalty_factor
    yield RULE.finding(
        severity,
        names[worst],
        f"{listing(pulled)} shrank while the data stayed unfitted, {names[worst]!r} to "
        f"{left[worst]:.2g} of its first size. {causes[worst]} {went}",
        f"Divide {knob} by 100, then raise it only while validation improves.",
        int(history.steps[(sizes[worst] < _SHRINKING * sizes[worst, 0]).argmax()]),
    )


def _cause(history: History, name: str, along: float, is_last: bool) -> str | None:
    """The penalty or decay that the record shows to pull on this weight, as a sentence."""
    facts, weight = history.optimizer_facts, history[name, "weight"]
    is_declared = facts.has_penalty or history.weight(name).penalized
    # The data's own gradient points along a last layer, or a few numbers, that are too large.
    is_telling = not is_last and weight.count[0] >= _FEWEST_ELEMENTS
    if along > ALONG_WEIGHT and (is_declared or is_telling):
        return f"Its gradient points along the weight (cosine {along:.2f}), as a penalty's does."
    if is_declared:
        return "The loss has a penalty on the weights."
    if not (decay := facts.weight_decay):
        return None
    # Decay is either taken off the weights at the learning rate, or added to the gradient.
    taken_off = decay * history.scalar("learning_rate").values.sum()
    gradient = typical(grid(history, [name], "weight_grad", "norm")[0])
    if taken_off > 1 - _SHRINKING or decay * weight.norm[0] > gradient / 4:
        return f"The optimizer has a weight decay of {decay:.3g}."
    return None
