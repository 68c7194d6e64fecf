"""Weights that no gradient reaches, or that the optimizer was never given."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gradsight._checks.case import Case
from gradsight._checks.penalties import split_loss
from gradsight._checks.persistence import is_zero, trained
from gradsight._checks.routes import in_order, mention, original, receivers
from gradsight._checks.why import Break, find_break
from gradsight._core.errors import listing
from gradsight._core.findings import Finding, Severity
from gradsight._core.ops import Op, OpGraph

_IF_MEANT = "If that is meant, name the weights in frozen=."
_LAYER_ROLES = ("product", "convolution", "add", "batch_norm", "call")


def missing_gradients(case: Case) -> Iterator[Finding]:
    """None, or a penalty's gradient alone. One finding for each break."""
    ops = case.ops
    terms = split_loss(ops)
    losses = terms.data if terms.data and terms.penalties else ops.losses
    by_any, by_data = receivers(ops, ops.losses), receivers(ops, losses)
    behind: dict[Break, list[str]] = defaultdict(list)
    for name in _expected(case):
        has_one = (name, "weight_grad") in case.first
        if name in by_data or not ops.losses:
            if ops.weights[name].is_held and not (has_one or ops.weights[name].applied):
                behind[_withheld(ops, name)].append(name)
        elif name in by_any or not has_one or is_zero(case.first, name, "weight_grad"):
            behind[find_break(ops, name, losses)].append(name)
    cut_off = [name for names in behind.values() for name in names]
    for found, names in behind.items():
        gets = "only a penalty's gradient" if by_any.issuperset(names) else "no gradient"
        message = f"{listing(names)} get{'s' * (len(names) == 1)} {gets}: {found.cause}"
        is_meant = _is_target(case, found, names, cut_off)
        yield Finding(
            "no-gradient",
            "note" if is_meant else "error",
            names[0],
            message + " This looks like a target network." * is_meant,
            f"{found.fix} {_IF_MEANT}",
            source=found.source or ops.producers[names[0]].source,
        )


def idle_models(case: Case) -> Iterator[Finding]:
    """A model that runs, and that nothing trains. Most are a GAN's other half, or a teacher."""
    ops = case.ops
    reached, expected = receivers(ops, ops.losses), set(_expected(case))
    idle: dict[str | None, list[str]] = defaultdict(list)
    for name in _not_excused(case):
        if ops.losses and name not in expected and name not in reached:
            idle[ops.weights[name].model].append(name)
    for names in idle.values():
        found = find_break(ops, names[0], ops.losses)
        message = f"This step does not train the model of {listing(names)}: {found.cause}"
        fix = f"Nothing, if another step trains it or it is meant to stay. Otherwise: {found.fix}"
        yield Finding("no-gradient", "note", names[0], message, fix, source=found.source)


def left_out(case: Case) -> Iterator[Finding]:
    """The loss has a gradient for the weight, but the optimizer does not hold it."""
    ops = case.ops
    reached, expected = receivers(ops, ops.losses), set(_expected(case))
    groups: dict[Severity, list[str]] = defaultdict(list)
    for name in _not_excused(case):
        if name in reached and not ops.weights[name].is_held:
            groups["error" if name in expected else "note"].append(name)
    for severity, names in groups.items():
        # A graph does not show whether a weight was left out, or was dropped for its None.
        custom = _custom_gradient_after(ops, names[0])
        doubt = f" Or the custom gradient of {mention(custom)} returns None." if custom else ""
        yield Finding(
            "not-updated",
            "note" if _mirror_the_trained(case, names) else severity,
            names[0],
            f"The loss has a gradient for {listing(names)}, which the optimizer does not hold."
            + doubt,
            "Give the optimizer every trainable variable, listed after the model is built. "
            + _IF_MEANT,
            source=ops.producers[names[0]].source,
        )


def _not_excused(case: Case) -> list[str]:
    weights = case.ops.weights.items()
    return [name for name, w in weights if name not in case.frozen and not w.is_held_elsewhere]


def _expected(case: Case) -> list[str]:
    """The weights that should train. A model that is left alone as a whole is another step's."""
    weights = case.ops.weights
    models = {None, *(weight.model for weight in weights.values() if weight.is_held)}
    return [name for name in _not_excused(case) if weights[name].model in models]


def _withheld(ops: OpGraph, name: str) -> Break:
    """There is a route for the gradient, and yet the optimizer was given None."""
    if op := _custom_gradient_after(ops, name):
        cause = f"the custom gradient of {mention(op)} may return None for it."
        return Break(cause, "Return a gradient for each argument and variable.", op.source)
    return Break(
        "the optimizer was given None in its place.",
        "Call zero_grad() before backward(), and not between it and step()."
        if ops.framework == "torch"
        else "See that the tape watches it, and that gradients and variables are paired in order.",
    )


def _custom_gradient_after(ops: OpGraph, name: str) -> Op | None:
    made = (ops.producers[each] for each in ops.downstream([name]).intersection(ops.forward))
    return next(iter(in_order(ops, (op for op in made if op.role == "custom"))), None)


def _is_target(case: Case, found: Break, names: Sequence[str], cut_off: Sequence[str]) -> bool:
    """Whether the weights compute what the trained ones are compared with."""
    ops, is_held = case.ops, any(case.ops.weights[name].is_held for name in names)
    if found.stop is None:
        return not is_held and _mirror_the_trained(case, cut_off)
    learning = receivers(ops, ops.losses).intersection(trained(case))
    after = ops.downstream(found.stop.outputs).intersection(ops.forward)
    later = in_order(ops, (ops.producers[name] for name in after))
    layers = (op for op in later if op.role in _LAYER_ROLES)
    if any(original(ops, each) in learning for op in layers for each in op.inputs):
        return False  # a trained layer builds on it, so it is in mid-network
    beside = ops.downstream(learning) - after
    meeting = next((op for op in later if not beside.isdisjoint(op.inputs)), None)
    if meeting is None or meeting.role in ("add", "move"):
        return False  # one branch of the network
    return not is_held or not _shapes(ops, names) - _shapes(ops, list(learning))


def _mirror_the_trained(case: Case, names: Sequence[str]) -> bool:
    return len(names) > 1 and _shapes(case.ops, names) == _shapes(case.ops, trained(case))


def _shapes(ops: OpGraph, names: Sequence[str]) -> Counter[object]:
    return Counter(ops.specs[name].shape for name in names)
