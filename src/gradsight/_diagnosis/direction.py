"""Updates that follow something else than the data's gradient: its opposite, a pile, a penalty."""

import math
from collections.abc import Iterator

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.findings import Finding, Severity
from gradsight._core.tensors import TARGET
from gradsight._diagnosis.history import History
from gradsight._diagnosis.motion import grid, layers, matrices, over, typical
from gradsight._diagnosis.progress import FEWEST_STEPS, progress

# The cosine of update and gradient from which a step climbs. An unrelated direction has about 0.
_UPHILL = 0.1
# Momentum coasts uphill for a while, and where it swings, half of the time.
_MOSTLY, _OPENING, _FEWEST = 0.85, 32, 3
# A negated loss has no floor. Similarities and overlaps, which are rightly negative, stop at -1.
_SUNK, _BOTTOMLESS = 5.0, 1e3
# No usual activation function has a slope above this, so one batch gives a bias no more.
_STEEPEST = 2.0
# An L2 penalty's gradient has a cosine of 1 with its weight, and an L1 penalty's about 0.8.
_ALONG_WEIGHT = 0.7
# Shares of the weights' first size. Learning alone leaves them as large as they were, or larger.
_SHRINKING, _WANING, _SHRUNK, _COLLAPSED = 0.9, 0.65, 0.4, 0.1
# The gradient at the output measures the error alone, with no penalty. Shares of its first size.
_UNFITTED, _FITTED = 0.7, 0.4


def wrong_direction(history: History) -> Iterator[Finding]:
    names, went = history.names("update"), progress(history)
    along = grid(history, names, "update", "cosine")[:, :_OPENING]
    known = np.isfinite(along).sum(axis=1)
    if not (known >= _FEWEST).any():
        history.skip("wrong-direction", f"it takes {_FEWEST} steps with gradients and updates")
    # An update that is all weight decay has the opposite of the gradient's cosine with the weight.
    is_decay = abs(along + grid(history, names, "weight_grad", "cosine")[:, :_OPENING]) < along / 2
    climbs = ((along > _UPHILL) & ~is_decay).sum(axis=1)
    # Momentum begins empty, so a fresh optimizer that works never begins with a climb.
    begins_down = (along[:, :1] < 0).any(axis=1)
    is_climbing = (known >= _FEWEST) & (climbs >= _MOSTLY * known) & ~begins_down
    losses = went.curve.values
    if is_climbing.any():
        climbing = [name for name, it_is in zip(names, is_climbing, strict=True) if it_is]
        yield Finding(
            "wrong-direction",
            "error",
            climbing[0],
            f"The update of {listing(climbing)} goes up the gradient, not down: their cosine is "
            f"{typical(along[is_climbing].ravel()):+.2f}. {went}",
            "Subtract the gradient: look for a flipped sign in the update, in the gradients or in "
            f"the learning rate{history.by_framework('', ', and for maximize=True', '')}. To "
            "maximise something, minimise its negative.",
            int(history.steps[0]),
        )
    elif len(losses) >= _FEWEST and losses.max() < 0:
        has_targets = history.series(TARGET, "activation") is not None
        if losses.min() < (_SUNK if has_targets else _BOTTOMLESS) * min(went.first, -1):
            yield Finding(
                "wrong-direction",
                "error",
                None,
                f"The loss is negative throughout and sank from {went.first:.4g} to "
                f"{losses.min():.4g}, as an error does that is being maximised.",
                "Check the loss's sign. A log-likelihood needs a minus, and an error needs none.",
                int(went.curve.steps[0]),
            )


def stale_gradients(history: History) -> Iterator[Finding]:
    if len(history.steps) < _FEWEST:
        history.skip("stale-gradients", f"it takes {_FEWEST} recorded steps")
        return
    steps, left = history.scalar("leftover_gradient")
    steps = steps[left != 0]
    # Once is a warm-up pass or a resumed loop, and not a habit.
    if len(steps) >= max(_FEWEST - 1, len(history.recorded) / 4):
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
    yield Finding(
        "stale-gradients",
        "error",
        name,
        f"{evidence} {progress(history)}",
        "Call optimizer.zero_grad() after each optimizer.step(), or before the next backward pass."
        if history.framework == "torch"
        else "Set the accumulated gradients to zero after each update.",
        step,
    )


def _more_than_one_batch(history: History) -> tuple[str, int, float] | None:
    """A bias's gradient is a sum of its layer's, which Cauchy-Schwarz bounds."""
    if history.framework == "torch" or history.description.world_size > 1:
        return None
    for layer in layers(history)[-1:]:
        stem = layer.partition(":")[0]
        own = [n for n in history.names("weight_grad") if history.facts(n).get("layer") == stem]
        biases = [name for name in own if len(history.shape(name) or ()) == 1]
        is_reused = f"{stem}#2" in history.description.kinds
        if len(biases) != 1 or is_reused or history.names("state"):
            return None
        norm, count = (grid(history, [layer], "activation_grad", c)[0] for c in ("norm", "count"))
        most = norm * np.sqrt(count / math.prod(history.shape(biases[0]) or ()))
        times = grid(history, biases, "weight_grad", "norm")[0] / most
        is_beyond = times > _STEEPEST
        # A penalty on the bias adds to its gradient too, but along the bias.
        is_penalty = typical(grid(history, biases, "weight_grad", "cosine")[0]) > _ALONG_WEIGHT
        if not is_beyond[0] and is_beyond.mean() > 1 / 4 and not is_penalty:
            return biases[0], int(history.steps[is_beyond.argmax()]), typical(times[is_beyond])
    return None


def penalty_dominates(history: History) -> Iterator[Finding]:
    names, went = matrices(history), progress(history)
    if went.outcome == "unknown" or not names or not len(history.steps):
        history.skip("penalty-dominates", f"it takes the weights and {FEWEST_STEPS} losses")
        return
    sizes = grid(history, names, "weight", "norm")
    left = sizes[:, -1] / sizes[:, 0]
    along = over(np.nanmedian, grid(history, names, "weight_grad", "cosine")[:, :_OPENING], axis=1)
    is_pulled = (left < _SHRUNK) | ((left < _SHRINKING) & (along > _ALONG_WEIGHT))
    if (left < _WANING).all():
        is_pulled[:] = True
    # Where the inputs predict nothing, the data alone takes the last layer to 0.
    if not is_pulled[: max(len(names) - 1, 1)].any() or went.outcome == "diverged":
        return
    errors = over(np.nanmax, grid(history, layers(history)[-1:], "activation_grad", "rms"))
    error_left = np.divide(typical(errors[-8:]), typical(errors[:3]))
    if not went.has_failed and not error_left > _FITTED:
        return
    worst = int(np.where(is_pulled, left, np.inf).argmin())
    is_crushed = (is_pulled.mean() >= 1 / 2 and left[worst] < _SHRUNK) or left[worst] < _COLLAPSED
    is_harmed = error_left > _UNFITTED and (is_crushed or along[worst] > _ALONG_WEIGHT)
    # The loss falls as the penalty does, so it cannot show that nothing was learnt.
    has_failed = went.has_failed or (is_harmed and left.max() < _SHRUNK)
    severity: Severity = "error" if has_failed else "warning" if is_harmed else "note"
    how = (
        f"Its gradient points along the weight itself (cosine {along[worst]:.2f}), as a penalty's "
        "does."
        if along[worst] > _ALONG_WEIGHT
        else "The gradient does not point that way, so the optimizer's weight decay does it."
    )
    pulled = [name for name, it_is in zip(names, is_pulled, strict=True) if it_is]
    knob = history.by_framework(
        "the regularizers' factors, or the optimizer's weight_decay=,",
        torch="weight_decay=, or the factor of the penalty in the loss,",
        graph="the factor of the penalty in the loss",
    )
    yield Finding(
        "penalty-dominates",
        severity,
        names[worst],
        f"{listing(pulled)} shrank while the data stayed unfitted, {names[worst]!r} to "
        f"{left[worst]:.2g} of its first size. {how} {went}",
        f"Divide {knob} by 100, then raise it only while validation improves.",
        int(history.steps[(sizes[worst] < _SHRINKING * sizes[worst, 0]).argmax()]),
    )
