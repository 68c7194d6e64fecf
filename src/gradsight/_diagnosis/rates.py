"""Updates that are too large, or too small, for the loss to fall."""

from collections.abc import Iterator

import numpy as np

from gradsight._core.findings import Finding, Severity
from gradsight._diagnosis.history import History
from gradsight._diagnosis.motion import by_framework, matrices, over, stride, strides, typical
from gradsight._diagnosis.progress import FEWEST_STEPS, levels, progress

# Sizes are an update's share of its weights. Working rates give about 0.001 to 0.03, but healthy
# runs stray far outside that, so a size counts only together with what the loss did.
_LARGE = 0.05  # kept up, this replaces the weights every few dozen steps
_VIOLENT = 0.5  # one such step wipes out the initialisation
_SMALL = 5e-4
_SHORT_PATH = 0.3  # all updates laid end to end, as a share of the weights
# A loss this many times its first level, or its best, was thrown there. Batches vary less.
_THROWN = 3.0
# Having shed this much of the loss, a run has got over a rough start.
_RECOVERED = 0.8


def too_high(history: History) -> Iterator[Finding]:
    went, largest, usual = progress(history), *(stride(history, f) for f in _REDUCTIONS)
    if not len(largest.steps) or not len(went.curve.steps):
        history.skip("learning-rate-high", "it takes the loss and the updates")
        return
    steps, losses = went.curve
    # Where single batches are wild, as with one example each, a peak must stand out from them too.
    is_high = losses > _THROWN * abs(went.first)
    is_thrown = is_high.any() and (went.has_failed or losses.max() > 2 * _THROWN * losses[0])
    is_thrown = is_thrown or (is_high[1:5].any() and largest.values[0] > _VIOLENT)
    peak, kept_up = largest.values.max(), typical(usual.values[len(usual.values) // 2 :])
    is_violent = usual.values[:5].max() > _VIOLENT
    stretches = levels(losses, 10)
    has_relapsed = went.last - stretches.min() > max(stretches.min(), abs(went.first) / 4)
    if is_thrown and peak > _LARGE:
        began = int(steps[is_high.argmax()])
        sign = f"The loss leapt to {losses.max():.4g} by step {steps[losses.argmax()]}."
    elif is_violent and not went.trains_well and went.outcome != "unknown":
        began, sign = int(largest.steps[0]), "The first updates overwrote the initial weights."
    elif went.outcome != "unknown" and np.isfinite(went.last) and kept_up > _LARGE:
        began, sign = (
            int(usual.steps[(usual.values > _LARGE).argmax()]),
            "The weights never settle.",
        )
    elif has_relapsed and np.isfinite(went.last) and peak > _LARGE and len(losses) >= FEWEST_STEPS:
        began = int(largest.steps[largest.values.argmax()])
        sign = f"The loss had been down to {stretches.min():.4g}, and rose again."
    else:
        return
    is_harmless = went.gain > _RECOVERED or (went.trains_well and not is_thrown)
    severity: Severity = "note" if is_harmless and not went.has_failed else went.severity
    upto = strides(history)[:, : np.searchsorted(history.steps, began) + 1]
    yield Finding(
        "learning-rate-high",
        severity,
        matrices(history)[int(np.nan_to_num(over(np.nanmax, upto, axis=1)).argmax())],
        f"{sign} One update was {peak:.2g} times the size of its weights, and the typical one "
        f"{typical(usual.values):.2g} times{_at_rate(history)}. {went}",
        f"Divide {_argument(history)} by 10 until the loss falls steadily. A warm-up or clipping "
        "the gradients may let you keep more of it.",
        began,
    )


def too_low(history: History) -> Iterator[Finding]:
    went, (steps, sizes) = progress(history), stride(history, np.nanmax)
    if went.outcome == "unknown" or not len(steps):
        history.skip("learning-rate-low", f"it takes the updates and {FEWEST_STEPS} losses")
        return
    if went.outcome == "diverged" or went.began_trained or not sizes.any():
        return
    taken = max(int(went.curve.steps[-1]), int(steps[-1])) + 1
    path = float(np.dot(sizes, np.diff(steps, append=taken)))
    mean = path / (taken - steps[0])
    if mean > _SMALL or path > _SHORT_PATH or went.trains_well:
        return
    rates = history.scalar("learning_rate").values
    if len(rates) > 2 and rates[-1] > rates[len(rates) * 3 // 4]:
        history.skip("learning-rate-low", "the rate is still warming up")
        return
    has_decayed = len(rates) > 0 and rates[-1] < rates.max() / 100
    yield Finding(
        "learning-rate-low",
        went.severity if went.guess else "note",  # or else it may have been trained before
        None,
        f"Even the fastest weights change by only {mean:.2g} of their size a step"
        f"{_at_rate(history)}, and by at most {path:.2g} in the whole run. {went}",
        f"The schedule took the rate down to {rates[-1]:.3g}. Let it decay more slowly, and see "
        "whether it counts steps where you meant epochs."
        if has_decayed
        else f"Multiply {_argument(history)} by 10 until the loss falls briskly. If you clip the "
        "gradients, see that the limit is not tiny.",
        int(steps[0]),
    )


_REDUCTIONS = (np.nanmax, np.nanmedian)


def _at_rate(history: History) -> str:
    rates = history.scalar("learning_rate").values
    return f", at a learning rate of up to {rates.max():.3g}" if len(rates) else ""


def _argument(history: History) -> str:
    name = by_framework(history, "learning_rate=", torch="lr=", graph="learning_rate=")
    return f"the optimizer's {name}" if history.optimizer != "manual" else "the step size"
