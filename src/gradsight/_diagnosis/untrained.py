"""no-gradient and not-updated: trainable weights that the data never changes."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._diagnosis.history import History, Series
from gradsight._diagnosis.neurons import starts_dead
from gradsight._diagnosis.wiring import Wiring, is_kernel

# What lies before a zero-initialised layer waits a step for each, and a warm-up may start at 0.
_FEWEST_STEPS = 8
# An L2 penalty's gradient is the weight times a number. Rounding takes 1e-15 off their cosine, and
# a data term even 1e-5 times as large takes more than this.
_PARALLEL = 1e-11
# float32 loses an update below this share of the weight. Then the gradient or the rate is too
# small, which other rules report.
_ROUNDING = 1e-7
_USUAL_RATE = 1e-3  # where the run has none
_PARTS = ("", ":logits", ":0")  # where a layer's gradient may be recorded

_BREAKS = {
    "torch": ".detach(), .item(), .numpy(), torch.tensor(x), no_grad, argmax or round",
    "keras": "stop_gradient, argmax, round, a cast to integers or a NumPy call",
    "tensorflow": "stop_gradient, .numpy(), argmax, round, a cast, or work outside the tape",
    "tf.compat.v1": "stop_gradient, py_func, argmax, round or a cast to integers",
}
_HAND_OVER = {
    "torch": "Make the optimizer from model.parameters() after the last change to the model. To "
    "freeze a weight, call requires_grad_(False).",
    "tf.compat.v1": "Add them to var_list. To freeze a variable, make it with trainable=False.",
}
_HAND_OVER_ELSEWHERE = (
    "Give model.trainable_variables, read after the model is built, to both the tape and the "
    "optimizer. To freeze a layer, set trainable=False."
)


def no_gradient(history: History) -> Iterator[Finding]:
    if not history.names("weight_grad"):
        history.skip("no-gradient", "no weight's gradient is recorded")
        return
    if len(history.steps) < _FEWEST_STEPS:
        history.skip("no-gradient", f"needs {_FEWEST_STEPS} recorded steps")
    wiring = Wiring(history)
    facts = history.description.facts
    lacks = {name: "no gradient" for name in facts if facts[name].get("cut_off")}
    lacks |= {name: lack for name in _trained(history) if (lack := _lack(history, name))}
    if "only zeros" in lacks.values():
        is_dead = starts_dead(history)
        lacks = {
            name: lack
            for name, lack in lacks.items()
            if lack != "only zeros" or not (is_dead or _cancels(history, wiring, name))
        }
    if not lacks:
        return
    first = next(iter(lacks))
    alike = [name for name, lack in lacks.items() if lack == lacks[first]]
    message = f"{listing(alike)} got {lacks[first]} at every recorded step."
    if others := [name for name in lacks if name not in alike]:
        message += f" The data gives none to {listing(others)} either."
    message += _where_to_look(history, first, lacks)
    fix = (
        "Between these weights and the loss, look for "
        f"{_BREAKS.get(history.framework, 'an op with no gradient')}, a factor of 0, or a layer "
        "whose result is not used. If they are not meant to train, freeze them."
    )
    is_idle = all("recurrent_kernel" in name or "weight_hh" in name for name in lacks)
    if is_idle:
        fix = "A sequence of one step leaves them nothing to do. Look at the order of the axes."
    step = int((history.series(first, "weight") or history).steps[0])
    yield Finding("no-gradient", "note" if is_idle else "error", first, message, fix, step)


def _where_to_look(history: History, first: str, lacking: Collection[str]) -> str:
    layer = history.facts(first).get("layer")
    outputs = [*history.names("activation"), *history.names("state")]
    called = {*outputs, *(name.partition(":")[0] for name in outputs)}
    if layer and called and layer not in called:  # so it has no place in the forward order
        return f" No output of {layer!r} was recorded, so check that it is called."
    names = history.names("weight")
    names = names[names.index(first) :] if first in names else names
    later = [name for name in names if name not in lacking and _is_fed(history, name)]
    return f" The next weight that gets one is {later[0]!r}." if later else ""


def _trained(history: History) -> list[str]:
    return [name for name in history.names("weight") if not history.facts(name).get("restricted")]


def _series(history: History, name: str, kind: str) -> Series:
    series = history.series(name, kind)
    assert series is not None
    return series


def _is_fed(history: History, name: str) -> bool:
    gradient = history.series(name, "weight_grad")
    return gradient is not None and bool(gradient.norm.any())


def _lack(history: History, name: str) -> str | None:
    """What the weight gets in place of a gradient from the data."""
    weight, gradient = _series(history, name, "weight"), history.series(name, "weight_grad")
    if len(weight.steps) < _FEWEST_STEPS or not weight.count[0]:
        return None
    if len(history.description.first_steps) > 1 and _moves_between_steps(history, name):
        return None  # another optimizer's loss trains it
    if gradient is None:
        return None if "weight_grad" in history.description.kinds[name] else "no gradient"
    if len(gradient.steps) < _FEWEST_STEPS or not gradient.is_finite.all():
        return None
    if not gradient.norm.any():
        return "only zeros"
    cosines = gradient.cosine[gradient.norm > 0]
    is_l2 = (cosines > 1 - _PARALLEL).all()
    # An L1 penalty's is the weight's sign times a number, and the same number at every step.
    is_l1 = (cosines > 0).all() and np.ptp([gradient.max, -gradient.min]) == 0
    is_varied = weight.std[0] > 0 and weight.count[0] > 2
    return "only a penalty's gradient" if is_varied and (is_l2 or is_l1) else None


def _moves_between_steps(history: History, name: str) -> bool:
    update = history.series(name, "update")
    is_left = update is None or not update.norm.any()
    return is_left and not _is_steady(_series(history, name, "weight"))


def _is_steady(weight: Series) -> bool:
    return not np.ptp([weight.mean, weight.norm, weight.min, weight.max], axis=1).any()


def _cancels(history: History, wiring: Wiring, name: str) -> bool:
    """Whether it is a shift that makes no difference, as before batch norm or a softmax."""
    if is_kernel(history, name) and "bias" not in name:
        return False
    layer = history.facts(name).get("layer", "")
    arriving = history.series(layer, "activation_grad")
    has_fed_siblings = bool(layer) and any(_is_fed(history, w) for w in wiring.weights[layer])
    return has_fed_siblings or bool(arriving and arriving.norm.any())


def not_updated(history: History) -> Iterator[Finding]:
    if len(history.steps) < _FEWEST_STEPS:
        history.skip("not-updated", f"needs {_FEWEST_STEPS} recorded steps")
        return
    if unheld := _unheld(history):
        is_backbone = _is_backbone(history, unheld)
        yield Finding(
            "not-updated",
            "note" if is_backbone else "error",
            unheld[0],
            f"No optimizer holds {listing(unheld)}, so they never move, though they are trainable."
            + " They look trained already, so this may be meant." * is_backbone,
            _HAND_OVER.get(history.framework, _HAND_OVER_ELSEWHERE),
            int(history.steps[0]),
        )
        if not is_backbone:
            return
    rates = history.scalar("learning_rate").values
    rate = float(rates.max()) if len(rates) else _USUAL_RATE
    still = [n for n in _trained(history) if n not in unheld and _is_still(history, n, rate)]
    if not still:
        return
    gradient, update = (_series(history, still[0], kind) for kind in ("weight_grad", "update"))
    if update.norm.any():
        cause = "Each update is undone before the next step."
        fix = "Move whatever initialises, loads or assigns the weights out of the training loop."
    elif rate == 0:
        cause = "The learning rate is 0."
        fix = "Set a rate above 0. If a schedule gives it, see that the schedule advances."
    else:
        cause = "Every update is exactly 0."
        fix = (
            "Look for a learning rate of 0 in their group, gradients that are zeroed or clipped "
            "to nothing before the step, or weights kept in half precision."
        )
    yield Finding(
        "not-updated",
        "error",
        still[0],
        f"{listing(still)} get a gradient, the first with a norm of {np.median(gradient.norm):.3g}"
        f", but are the same at step {update.steps[-1]} as at step {update.steps[0]}. {cause}",
        fix,
        int(update.steps[0]),
    )


def _unheld(history: History) -> list[str]:
    """Those that the loss depends on. Of some, the run has facts and no rows."""
    found = []
    facts = history.description.facts
    for name in dict.fromkeys([*history.names("weight"), *facts]):
        known = history.facts(name)
        if known.get("held", True) or known.get("restricted") or known.get("cut_off"):
            continue
        if (weight := history.series(name, "weight")) is not None:
            is_idle = _is_fed(history, name) and _is_steady(weight)
        elif name in history.description.kinds:
            is_idle = False  # another optimizer's steps have it
        else:
            layer = known.get("layer")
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
    firsts = {name: _series(history, name, "weight").where(slice(1)) for name in unheld}
    # Biases start equal, except that PyTorch draws them and kernels within 1 / sqrt(inputs).
    has_biases = any(w.std[0] > 0 for name, w in firsts.items() if not is_kernel(history, name))
    return has_biases and any(
        weight.max[0] ** 2 * math.prod((history.shape(name) or ())[1:]) > 1.01
        for name, weight in firsts.items()
        if is_kernel(history, name)
    )


def _is_still(history: History, name: str, rate: float) -> bool:
    weight = _series(history, name, "weight")
    gradient, update = history.series(name, "weight_grad"), history.series(name, "update")
    if not (gradient and update) or len(gradient.steps) < _FEWEST_STEPS or not _is_steady(weight):
        return False
    if not gradient.is_finite.all():
        return False
    visible = _ROUNDING * weight.rms[0]
    if update.norm.any():  # a constraint may hold a single number at its bound
        return bool(weight.std[0] > 0 and np.median(update.rms) > 10 * visible)
    return bool((rate or 1) * np.median(gradient.rms) > visible)
