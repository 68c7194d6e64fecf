"""no-gradient: trainable weights that get None, zeros, or only a penalty's gradient."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.facts import Facts, WeightFacts
from gradsight._core.ops import Op, OpGraph
from gradsight._core.roles import Role
from gradsight._core.snapshot import Snapshot
from ..evidence.run.history import STEPS_TO_WAKE
from ..evidence.run.neurons import starts_dead
from ..evidence.run.wiring import Wiring
from ..evidence.step.breaks import Break, find_break
from ..evidence.step.case import IF_MEANT, is_zero, span
from ..evidence.step.loss_terms import split_loss
from ..evidence.step.routes import (
    custom_gradient_after,
    in_order,
    mention,
    original,
    receivers,
    users,
)
from ..registry import CannotJudge, Case, Findings, History, Rule, Severity

RULE = Rule(
    "no-gradient",
    explains=["penalty-dominates", "fading"],
    without_loss="its cause, and a gradient that is a penalty's alone, cannot be told",
)

_LAYER_ROLES = ("product", "convolution", "add", "batch_norm", "call")

_ZERO_CAUSES: dict[Role, tuple[str, str]] = {
    "relu": ("is off for every example", "Look at the biases and the scale of its inputs."),
    "clip": ("clips every element", "Widen the bounds, or compute the loss from logits."),
    "step": ("is constant in pieces", "Use a smooth stand-in, or a straight-through estimator."),
    "sigmoid": ("is saturated", "Scale the inputs and the initial weights down."),
    "tanh": ("is saturated", "Scale the inputs and the initial weights down."),
    "softmax": ("is saturated, or over one unit", "Look at its axis and the scale of its inputs."),
    "select": ("always takes the other branch", "Look at its condition."),
    "custom": ("has a custom gradient that gives zeros", "Look at that gradient."),
}

# An L2 penalty's gradient is the weight times a number. Rounding takes 1e-15 off their cosine, and
# a data term even 1e-5 times as large takes more than this.
_PARALLEL = 1e-11

# A published model has parts, such as a pooler or a mask token, that most tasks leave unused.
_FEW = 0.2
_SPARE = "A published model often has parts that a task does not use."


@RULE.on_step(80)
def missing_gradients(case: Case) -> Findings:
    """None, or a penalty's gradient alone. One finding for each break."""
    ops = case.ops
    terms = split_loss(ops)
    losses = terms.data if terms.data and terms.penalties else ops.losses
    by_any, by_data = receivers(ops, ops.losses), receivers(ops, losses)
    behind: dict[Break, list[str]] = defaultdict(list)
    for name in case.expected_to_train():
        has_one = (name, "weight_grad") in case.first
        if name in by_data or not ops.losses or (has_one and ops.passes_left_out):
            if ops.weights[name].is_held and not (has_one or ops.weights[name].applied):
                behind[_withheld(ops, name)].append(name)
        elif name in by_any or not has_one or is_zero(case.first, name, "weight_grad"):
            behind[find_break(ops, name, losses)].append(name)
    cut_off = [name for names in behind.values() for name in names]
    for found, names in behind.items():
        gets = "only a penalty's gradient" if by_any.issuperset(names) else "no gradient"
        message = f"{listing(names)} {'get' if names[1:] else 'gets'} {gets}: {found.cause}"
        severity: Severity = "error"
        if _is_target(case, found, names, cut_off):
            severity, message = "note", f"{message} This looks like a target network."
        elif found.stop is None and _are_spare_parts(case.facts, cut_off, ops.weights):
            severity, message = "note", f"{message} {_SPARE}"
        source = found.source or ops.producers[names[0]].source
        yield RULE.finding(severity, names[0], message, f"{found.fix} {IF_MEANT}", source=source)


@RULE.on_step(82)
def idle_models(case: Case) -> Findings:
    """A model that runs, and that nothing trains. Most are a GAN's other half, or a teacher."""
    ops = case.ops
    reached, expected = receivers(ops, ops.losses), set(case.expected_to_train())
    idle: dict[str | None, list[str]] = defaultdict(list)
    for name in case.not_excused():
        if ops.losses and name not in expected and name not in reached:
            idle[ops.weights[name].model].append(name)
    for names in idle.values():
        found = find_break(ops, names[0], ops.losses)
        message = f"This step does not train the model of {listing(names)}: {found.cause}"
        fix = f"Nothing, if another step trains it or it is meant to stay. Otherwise: {found.fix}"
        yield RULE.finding("note", names[0], message, fix, source=found.source)


def _are_spare_parts(facts: Facts, names: Collection[str], weights: Collection[str]) -> bool:
    published = {name for name in {*weights, *names} if facts.of(name, WeightFacts).in_library}
    return published.issuperset(names) and len(names) < _FEW * len(published)


def _withheld(ops: OpGraph, name: str) -> Break:
    """There is a route for the gradient, and yet the optimizer was given None."""
    if op := custom_gradient_after(ops, name):
        cause = f"the custom gradient of {mention(op)} may return None for it."
        return Break(cause, "Return a gradient for each argument and variable.", op.source)
    return Break(
        "the optimizer was given None in its place.", ops.traits.wording.hand_over_gradient
    )


def _is_target(case: Case, found: Break, names: Sequence[str], cut_off: Sequence[str]) -> bool:
    """Whether the weights compute what the trained ones are compared with."""
    ops, is_held = case.ops, any(case.ops.weights[name].is_held for name in names)
    if found.stop is None:
        return not is_held and case.mirror_the_trained(cut_off)
    learning = receivers(ops, ops.losses).intersection(case.trained())
    after = ops.downstream(found.stop.outputs).intersection(ops.forward)
    later = in_order(ops, (ops.producers[name] for name in after))
    layers = (op for op in later if op.role in _LAYER_ROLES)
    if any(original(ops, each) in learning for op in layers for each in op.inputs):
        return False  # a trained layer builds on it, so it is in mid-network
    beside = ops.downstream(learning) - after
    meeting = next((op for op in later if not beside.isdisjoint(op.inputs)), None)
    if meeting is None or meeting.role in ("add", "move"):
        return False  # one branch of the network
    return not is_held or not case.shapes_of(names) - case.shapes_of(learning)


@RULE.on_step(81, caused_by=["identical-neurons", "output-loss-mismatch"])
def zero_gradients(case: Case) -> Findings:
    ops = case.ops
    reached = receivers(ops, ops.losses) if ops.losses else ops.weights.keys()
    suspects = [n for n in case.trained() if n in reached and not ops.weights[n].is_restricted]
    terms = split_loss(ops)
    penalised = set(ops.upstream(terms.penalties)) if terms.data else set()
    fed = cache(lambda step: receivers(step.ops, split_loss(step.ops).data))

    def is_starved(step: Snapshot, name: str) -> bool:
        if name in penalised:
            return _data_gives_zeros(step, name, fed(step))
        return is_zero(step, name, "weight_grad") and not _cancels(step, name)

    names, steps = case.lasting(suspects, is_starved)
    if waiting := [name for name in names if _awaits_a_zero_weight(steps[-1], name)]:
        reason = "wait for a zero-initialised weight to move, which it did not in the steps seen"
        case.skip(RULE.code, f"the zero gradients of {listing(waiting)} {reason}")
    if not (names := [name for name in names if name not in waiting]):
        return
    op = where_it_vanishes(ops, names[0])
    cause, fix = "", "Look for a factor or a mask of 0, or a loss that ignores the prediction."
    if op is not None:
        why, fix = _ZERO_CAUSES.get(op.role, ("has a factor of 0, or terms that cancel", fix))
        cause = f" It vanishes at {mention(op)}, which {why}."
    aside = "" if penalised.isdisjoint(names) else ", a penalty's aside,"
    # A margin that every example meets, or an exact fit, leaves nothing to learn from this batch.
    is_fitted = case.first.loss == 0 and op is not None and op.role in ("relu", "clip", "square")
    yield RULE.finding(
        "note" if is_fitted or (case.first.loss == 0 and case.first.step > 0) else "error",
        names[0],
        f"The gradient of {listing(names)}{aside} is all zeros {span(steps)}.{cause}",
        fix,
        source=op.source if op else None,
    )


def _cancels(step: Snapshot, name: str) -> bool:
    """Whether it is a shift that makes no difference, as before batch norm or a softmax."""
    assert step.ops
    sums = [
        op
        for op in users(step.ops, name)
        if op.role in ("add", "subtract", "batch_norm")
        or (op.role in ("product", "convolution") and name in op.inputs[2:])  # a fused bias
    ]
    arriving = (step.ops.gradient(op.outputs[0]) for op in sums if op.name in step.ops.forward)
    return any(gradient is None or gradient.any() for gradient in arriving)


def _data_gives_zeros(step: Snapshot, name: str, fed: set[str]) -> bool:
    """Whether every op that brings the weight together with data gets a gradient of zeros."""
    ops = step.ops
    assert ops
    results = {output for op in users(ops, name) for output in op.outputs}
    arriving = [ops.gradient(x) for x in results & fed]
    return bool(arriving) and all(each is not None and not each.any() for each in arriving)


def where_it_vanishes(ops: OpGraph, name: str) -> Op | None:
    """The first op after the weight whose result does get a gradient."""
    route = ops.downstream([name]) & receivers(ops, split_loss(ops).data or ops.losses)
    made = (ops.producers[each] for each in route)
    for op in in_order(ops, (op for op in made if op.role not in ("weight", "copy"))):
        gradients = (ops.gradient(output) for output in op.outputs)
        if any(gradient is not None and gradient.any() for gradient in gradients):
            return op
    return None


def _awaits_a_zero_weight(step: Snapshot, name: str) -> bool:
    """Whether the gradient is multiplied by zeros from a weight that is itself learning."""
    ops = step.ops
    assert ops
    op = where_it_vanishes(ops, name)
    factors = [x for x in (op.inputs if op else ()) if x in ops.values and not ops.values[x].any()]
    return any(
        is_zero(step, other, "weight")
        and (other, "weight_grad") in step
        and not is_zero(step, other, "weight_grad")
        for other in ops.weights.keys() & ops.upstream(factors)
    )


@RULE.on_run(80)
def in_run(history: History) -> Findings:
    if not history.names("weight_grad"):
        raise CannotJudge("no weight's gradient is recorded")
    if len(history.steps) < STEPS_TO_WAKE:
        history.skip(RULE.code, f"needs {STEPS_TO_WAKE} recorded steps")
    wiring = Wiring(history)
    if not (lacks := _lacks(history, wiring)):
        return
    first = next(iter(lacks))
    alike = [name for name, lack in lacks.items() if lack == lacks[first]]
    message = f"{listing(alike)} got {lacks[first]} at every recorded step."
    if others := [name for name in lacks if name not in alike]:
        message += f" The data gives none to {listing(others)} either."
    message += _where_to_look(history, first, lacks)
    fix = (
        "Between these weights and the loss, look for "
        f"{history.wording.gradient_breaks}, a factor of 0, or a layer "
        "whose result is not used. If they are not meant to train, freeze them."
    )
    severity: Severity = "note"
    if all(history.weight(name).purpose == "recurrent" for name in lacks):
        fix = (
            "Only their first time step reaches the loss. Look at the order of the axes, and at "
            "which end you read a backward direction."
        )
    elif _are_spare_parts(history.facts, lacks, history.names("weight")):
        message, fix = f"{message} {_SPARE}", "Nothing, or freeze them."
    elif all(_is_harmless_shift(history, wiring, name) for name in lacks):
        fix = "Nothing, if the loss cannot depend on this shift. Otherwise see that it is added."
    else:
        severity = "error"
    step = int((history.series(first, "weight") or history).steps[0])
    yield RULE.finding(severity, first, message, fix, step)


def _lacks(history: History, wiring: Wiring) -> dict[str, str]:
    """The `_lack` of each weight that has one, unless it is harmless or another rule's to tell."""
    lacks = {name: "no gradient" for name in history.facts.stored if history.weight(name).cut_off}
    lacks |= {name: lack for name in history.trained_in_full() if (lack := _lack(history, name))}
    if "only zeros" in lacks.values():
        is_dead = starts_dead(history)
        lacks = {
            name: lack
            for name, lack in lacks.items()
            if lack != "only zeros" or not (is_dead or _is_harmless_shift(history, wiring, name))
        }
    # An expert that gets no tokens is the router's doing.
    routed = tuple(router.rpartition(".")[0] for router in history.measures("load"))
    return {
        name: lack
        for name, lack in lacks.items()
        if not (name.startswith(routed) and _is_expert(history, name))
    }


def _where_to_look(history: History, first: str, lacking: Collection[str]) -> str:
    layer = history.weight(first).layer
    outputs = [*history.names("activation"), *history.names("state")]
    called = {*outputs, *(name.partition(":")[0] for name in outputs)}
    if layer and called and layer not in called:  # so it has no place in the forward order
        return f" No output of {layer!r} was recorded, so check that it is called."
    names = history.names("weight")
    names = names[names.index(first) :] if first in names else names
    later = [name for name in names if name not in lacking and history.has_gradient(name)]
    return f" The next weight that gets one is {later[0]!r}." if later else ""


def _lack(history: History, name: str) -> str | None:
    """What the weight gets in place of a gradient from the data."""
    weight, gradient = history[name, "weight"], history.series(name, "weight_grad")
    if len(weight.steps) < STEPS_TO_WAKE or not weight.count[0]:
        return None
    if len(history.description.first_steps) > 1 and _moves_between_steps(history, name):
        return None  # another optimizer's loss trains it
    if gradient is None:
        return None if "weight_grad" in history.description.kinds[name] else "no gradient"
    if len(gradient.steps) < STEPS_TO_WAKE or not gradient.is_finite.all():
        return None
    if not gradient.norm.any():
        return "only zeros"
    cosines = gradient.cosine[gradient.norm > 0]
    is_l2 = (cosines > 1 - _PARALLEL).all()
    # An L1 penalty's is the weight's sign times a number, and the same number at every step.
    is_one_size = np.allclose(
        gradient.norm, gradient.max * np.sqrt(gradient.count - gradient.zeros), rtol=1e-3, atol=0
    )
    is_l1 = (cosines > 0).all() and is_one_size and np.ptp([gradient.max, -gradient.min]) == 0
    is_varied = weight.std[0] > 0 and weight.count[0] > 2
    return "only a penalty's gradient" if is_varied and (is_l2 or is_l1) else None


def _is_expert(history: History, name: str) -> bool:
    """Whether a sibling, whose name differs only in its numbers, gets a gradient."""
    pattern = re.sub(r"\d+", r"\\d+", re.escape(name))
    return any(
        re.fullmatch(pattern, x) and history.has_gradient(x) for x in history.names("weight")
    )


def _moves_between_steps(history: History, name: str) -> bool:
    update = history.series(name, "update")
    is_left = update is None or not update.norm.any()
    return is_left and not history[name, "weight"].is_steady


def _is_harmless_shift(history: History, wiring: Wiring, name: str) -> bool:
    """Whether it is a shift that makes no difference, as before batch norm or a softmax."""
    if history.is_kernel(name) and history.weight(name).purpose != "bias":
        return False
    layer = history.weight(name).layer or ""
    arriving = history.series(layer, "activation_grad")
    has_fed_siblings = bool(layer) and any(history.has_gradient(w) for w in wiring.weights[layer])
    return has_fed_siblings or bool(arriving and arriving.norm.any())
