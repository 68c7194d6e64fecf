"""output-loss-mismatch: the model's last function, its loss and its targets do not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gradsight._core.errors import counted
from gradsight._core.facts import Loss, LossFacts, TensorFacts
from gradsight._core.findings import SEVERITIES
from gradsight._core.ops import Op
from gradsight._core.tensors import OUTPUT, TARGET, Array
from gradsight._core.walk import reachable
from ..evidence.head import RANGES, Head, Verdict, judge_head
from ..evidence.run import neurons
from ..evidence.run.history import Series
from ..evidence.run.progress import progress
from ..evidence.run.wiring import Wiring, by_neuron, end_of
from ..evidence.spread import CLOSE, Spread, spread_of
from ..evidence.step.dataflow import Dataflow, place
from ..evidence.step.pairings import Pairing, pairings
from ..registry import Case, Finding, Findings, History, Rule

RULE = Rule(
    "output-loss-mismatch",
    explains=["wrong-direction", "no-gradient", "penalty-dominates", "runaway"],
)

# Logits that stay within 0 and 1 for this many recorded steps are no logits.
_FEWEST_STEPS = 32
_SOLVED = 0.5  # of a constant guess's loss. A run that ends below it has not suffered
# Pairs of which the second undoes the first's confidence.
_TWICE = {("softmax", s) for s in ("softmax", "log_softmax", "sigmoid")} | {("sigmoid", "sigmoid")}
Verdicts = Iterator[tuple[str, Verdict | None]]


@RULE.on_step(30, despite_non_finite=True)
def in_step(case: Case) -> Findings:
    flow = case.flow
    says_logits = bool(case.facts.of(TARGET, LossFacts).from_logits)
    heads = [*_squashes(flow), *(_paired_head(flow, each, says_logits) for each in pairings(flow))]
    found: dict[str, Finding] = {}
    for op, head in heads:
        verdict, name = judge_head(head, case.wording), place(op)
        if verdict and (name not in found or found[name].severity == "note"):
            message, fix, severity, _ = verdict
            found[name] = RULE.finding(severity, name, message, fix, source=op.source)
    yield from found.values()


def _squashes(flow: Dataflow) -> Iterator[tuple[Op, Head]]:
    """Softmaxes and sigmoids that are wrong whatever the loss."""
    for op in flow.forward:
        if op.role not in ("softmax", "log_softmax", "sigmoid") or op.inputs[0] not in flow.learned:
            continue
        scores, result = op.inputs[0], flow.value(op.outputs[0])
        before, is_last = _activation(flow, scores), op.outputs[0] not in flow.inner
        if op.role == "sigmoid":
            if is_last and before in ("sigmoid", "softmax"):
                yield flow.maker(scores), Head("binary", before, from_logits=True)
        elif before == "softmax" or (is_last and before == "sigmoid"):
            yield flow.maker(scores), Head("categorical", before, from_logits=True)
        # Attention over a single key has scores that are no layer's output, and is sound.
        elif before and result is not None and (result == (op.role == "softmax")).all():
            yield op, Head("categorical", "softmax", units=1)


def _with_target(head: Head, target: Array | Series | None, rows: Array | None = None) -> Head:
    """The head, with what is known of its targets.

    `rows` are the targets of a step, one example a row. A run has only their mean.
    """
    spread, total, is_one_hot = spread_of(target), math.nan, False
    if spread and isinstance(target, Series):
        if head.loss != "sparse":
            total = spread.mean * (head.units or 0)
            ones = target.count - target.zeros
            is_one_hot = np.allclose([target.norm**2, target.count / (head.units or 1)], ones)
        elif not spread.has_fractions and spread.high > (head.units or math.inf):
            return head  # the label stands for "ignore", as 255 often does
    if rows is not None:
        total = rows.sum(axis=-1, dtype=float).max()
        is_one_hot = bool(((rows == 1).sum(axis=-1) == 1).all() and total == 1)
    return replace(head, target=spread, target_sum=total, is_one_hot=is_one_hot)


def _paired_head(flow: Dataflow, pairing: Pairing, says_logits: bool) -> tuple[Op, Head]:
    """The op to point at, and the head that a pairing makes."""
    prediction, activation = pairing.prediction, _activation(flow, pairing.prediction)
    is_raw = pairing.from_logits and activation not in RANGES
    bypassed = _bypassed(flow, prediction) if is_raw else None
    shape = flow.shape(prediction)
    if pairing.op.role == "likelihood_loss":
        shape = flow.shape(pairing.op.inputs[0])[:2]  # its classes come second
    head = _head(pairing.loss, activation, shape, pairing.from_logits, flow.value(prediction))
    if bypassed:
        head = replace(head, activation=bypassed.role, from_logits=says_logits, is_bypassed=True)
    if pairing.target and not pairing.is_weighting:
        target = flow.value(flow.original(pairing.target))  # before any cast to integers
        has_rows = (
            len(shape) == 2 and flow.shape(pairing.target) == shape and _is_by_rows(flow, pairing)
        )
        head = _with_target(head, target, flow.value(pairing.target) if has_rows else None)
    culprit = pairing.op if pairing.is_swapped else bypassed or _maker(flow, prediction)
    return culprit, replace(head, is_swapped=pairing.is_swapped)


def _head(
    loss: Loss,
    function: str | None,
    shape: tuple[int, ...],
    from_logits: bool,
    values: Array | Series | None,
) -> Head:
    units = shape[-1] if len(shape) > 1 else None
    if function is None and isinstance(values, Series):
        function = _apparent_function(values, units)
    return Head(loss, function, units, from_logits, prediction=spread_of(values))


def _is_by_rows(flow: Dataflow, pairing: Pairing) -> bool:
    """False where the examples are columns, so that a row's sum means nothing."""
    target = flow.value(pairing.target or "")
    if pairing.op.role == "softmax_loss" or target is None or target.ndim != 2:
        return True
    return not np.allclose(target.sum(axis=0), 1)


def _activation(flow: Dataflow, tensor: str) -> str | None:
    """The function that gave these values: "linear" if a layer did, None if it is not known."""
    op = _maker(flow, tensor)
    if op.role in RANGES:
        return op.role
    if op.role == "add":
        terms = [each for each in op.inputs if not flow.is_parameter(each)]
        op = flow.maker(terms[0]) if len(terms) == 1 < len(op.inputs) else op
    is_layer = op.role in ("product", "convolution")
    weights = (each for each in op.inputs if flow.maker(each).role == "weight")
    return "linear" if is_layer and any(weights) else None


def _maker(flow: Dataflow, tensor: str) -> Op:
    """The op that computed these values, dropout aside."""
    op = flow.maker(tensor)
    sources = [each for each in op.inputs if each in flow.learned]
    return _maker(flow, sources[0]) if sources and op.layer_role == "dropout" else op


def _bypassed(flow: Dataflow, logits: str) -> Op | None:
    """A layer's last activation, which the loss left out to work on the logits."""
    for tensor in flow.behind([logits], ("copy",)):
        for op in flow.ops.consumers[tensor]:
            if op.role in ("softmax", "sigmoid") and op.layer and op not in flow.users(tensor):
                return op
    return None


@RULE.on_run(20)
def in_run(history: History) -> Findings:
    wiring = Wiring(history)
    find_heads = _among_ops if history.facts.framework.records_ops else _at_targets
    heads = list(find_heads(history, wiring))
    if not heads:
        history.skip(RULE.code, "the loss is not one that gradsight knows")
    verdicts = [(name, judge_head(head, history.wording)) for name, head in heads]
    verdicts += _in_layers(history, wiring)
    if not heads:
        verdicts += _under_unknown_loss(history, wiring)
    found = [(n, _with_harm(history, wiring, n, v)) for n, v in verdicts if v is not None]
    if found:  # one head's fault may show in several ways, so only the worst is told
        name, verdict = min(found, key=lambda each: SEVERITIES.index(each[1].severity))
        step = int(wiring.values(name).steps[0])
        yield RULE.finding(verdict.severity, name, verdict.message, verdict.fix, step)


def _with_harm(history: History, wiring: Wiring, name: str, verdict: Verdict) -> Verdict:
    """An oddity is a warning once it costs whole classes, or the run does poorly."""
    if not verdict.may_harm or (went := progress(history)).outcome == "unknown":
        return verdict
    if wiring.values(name).min.min() == 0 and len(history.shape(name)) == 2:
        sizes = by_neuron(history, "activation", ["rms"], neurons.last_steps(history), [name])
        if name in sizes and (lost := int((sizes[name].values[0] == 0).all(axis=0).sum())):
            harm = f"{counted(lost, 'unit')} gave 0 for every example in the last recorded steps."
            return verdict._replace(severity="warning", message=f"{verdict.message} {harm}")
    if not went.guess or went.last < _SOLVED * went.guess:
        return verdict
    return verdict._replace(severity="warning", message=f"{verdict.message} {went}")


def _under_unknown_loss(history: History, wiring: Wiring) -> Verdicts:
    """A bounded output, and targets of its shape that it cannot reach."""
    if wiring.ends(OUTPUT) != [OUTPUT] or (went := progress(history)).no_yardstick:
        return
    output, target = wiring.values(OUTPUT), None
    if moments := history.measures("moments").get(TARGET):
        target = Spread(moments.values[:, 0].min(), moments.values[:, 1].max())
    elif history.shape(TARGET) in (history.shape(OUTPUT), history.shape(OUTPUT)[:-1]):
        is_own = TARGET in wiring.names and wiring.values(TARGET).count[0] == output.count[0]
        target = spread_of(wiring.values(TARGET)) if is_own and not went.is_fine else None
    for name in [x for x in wiring.names if not end_of(x)][-1:]:
        function = history.layer(name).then or wiring.function(name)
        low, high = RANGES.get(function or "", (math.nan, math.nan))
        is_last = wiring.values(name).count[0] == output.count[0]
        if is_last and low <= output.min.min() and output.max.max() <= high:
            verdict = judge_head(Head("distance", function, target=target), history.wording)
            # A loss of unknown kind may take its target for something else, such as a reward.
            yield name, verdict and verdict._replace(severity="error" if moments else "warning")


def _in_layers(history: History, wiring: Wiring) -> Verdicts:
    """What is wrong under any loss."""
    for name in wiring.names:
        function, values = wiring.function(name), wiring.values(name)
        if (function == "softmax" and (values.min == 1).all()) or _is_lone_logit(history, name):
            yield name, judge_head(Head("distance", "softmax", units=1), history.wording)
        following = [
            wiring.function(u) for u in wiring.users[name] if wiring.role(u) == "activation"
        ]
        for second in (*following, history.layer(name).then):
            if (function, second) in _TWICE:
                message = (
                    f"The {function} of {name!r} goes through a {second} again. Scores from 0 to 1 "
                    "can never give a confident answer."
                )
                fix = f"Remove the first {function}. A loss on logits applies its own."
                yield name, Verdict(message, fix)
        shape = history.shape(name)
        rows, units = shape if len(shape) == 2 else (1, 1)
        is_last = end_of(name) == OUTPUT and function == "softmax"
        if is_last and 1 < rows != units and abs(values.mean[0] * rows - 1) < CLOSE:
            message = (
                f"The softmax adds up to 1 over the {rows} examples of a batch, and not over the "
                f"{units} classes."
            )
            yield name, Verdict(message, "Take it along the last axis.")


def _is_lone_logit(history: History, name: str) -> bool:
    """Whether a softmax that the run does not show is taken over this one unit."""
    if history.layer(name).then not in ("softmax", "log_softmax"):
        return False
    gradient = history.series(name, "activation_grad")
    return history.shape(name)[-1:] == (1,) and bool(gradient and not gradient.norm.any())


def _at_targets(history: History, wiring: Wiring) -> Iterator[tuple[str, Head]]:
    outputs, targets = wiring.ends(OUTPUT), wiring.ends(TARGET)
    for target in targets:
        facts, sources = history.facts.of(target, LossFacts), wiring.sources(target)
        loss, function, from_logits = facts.loss_kind, facts.prediction, bool(facts.from_logits)
        if loss and sources and not function:
            name, head = _recorded_head(history, wiring, loss, from_logits, sources[0], target)
            yield name, replace(head, units=facts.classes or head.units)  # the loss may squeeze
        elif loss:  # the function that the loss was given is known, if not the tensor
            if loss == "likelihood" and not (history.scalar("loss").values < 0).any():
                function = None  # log-probabilities by another route
            is_only = len(outputs) == len(targets) == 1
            shape = history.shape(outputs[0]) if is_only else ()
            fits = (
                len(shape) == 2 and history.shape(target) == shape[: 1 if loss == "sparse" else 2]
            )
            # Where the loss's argument was seen, and is no layer's output, ops came between.
            is_output = facts.prediction or history.facts.of(target, TensorFacts).inputs is None
            head = _head(loss, function, shape if fits and is_output else (), from_logits, None)
            labels = None if loss == "sparse" else wiring.values(target)
            yield outputs[0] if is_only else target, _with_target(head, labels)


def _among_ops(history: History, wiring: Wiring) -> Iterator[tuple[str, Head]]:
    """A graph's loss is a few ops, of which the first takes the prediction and the targets."""

    def unguarded(name: str) -> list[str]:
        """Back through what keeps a logarithm from 0."""
        is_guard = wiring.role(name) in ("clip", "add") and not wiring.weights[name]
        return wiring.sources(name)[:1] if is_guard else []

    head_of = partial(_recorded_head, history, wiring)
    for name in wiring.names:
        role, sources = wiring.role(name), wiring.sources(name)
        if (prediction := next((x for x in sources if x != TARGET), None)) is None:
            continue
        target = TARGET if TARGET in sources else None
        if role in ("softmax_loss", "sparse_softmax_loss"):
            loss: Loss = "categorical" if role == "softmax_loss" else "sparse"
            place, head = head_of(loss, True, prediction, target)
            yield place, replace(head, is_swapped=sources[0] == TARGET)
        elif target and role == "sigmoid_loss":
            yield head_of("binary", True, prediction, target)
        elif target and role == "multiply" and wiring.role(prediction) == "log":
            path = reachable(wiring.sources(prediction)[:1], unguarded)
            if path and wiring.role(path[0]) != "subtract":  # the other half, log(1 - p)
                loss = "categorical" if wiring.function(path[0]) == "softmax" else "binary"
                yield head_of(loss, False, path[0], target)
        elif target and role in ("subtract", "squared_difference"):
            is_direct = _is_direct(wiring, name, prediction)
            yield head_of("distance", False, prediction, target if is_direct else None)


def _recorded_head(
    history: History, wiring: Wiring, loss: Loss, from_logits: bool, given: str, target: str | None
) -> tuple[str, Head]:
    name = wiring.behind_reshapes(given)
    values, labels = wiring.values(name), wiring.values(target) if target else None
    head = _head(loss, wiring.function(name), history.shape(given), from_logits, values)
    # A graph may have made one-hot rows of them.
    may_be_recoded = history.facts.framework.records_ops and loss != "sparse"
    if labels and may_be_recoded and labels.count[0] != values.count[0]:
        labels = None
    return name, _with_target(replace(head, is_bypassed=f"{given}:logits" in wiring.names), labels)


def _is_direct(wiring: Wiring, difference: str, prediction: str) -> bool:
    """Whether the op is as large as it must be if the graph has not rescaled the targets."""
    result, ours, theirs = map(wiring.values, (difference, prediction, TARGET))
    gap = max(theirs.max[0] - ours.max[0], ours.min[0] - theirs.min[0], 0)
    least = gap if wiring.role(difference) == "subtract" else gap**2
    return bool(max(result.max[0], -result.min[0]) >= least * (1 - CLOSE))


def _apparent_function(values: Series, units: int | None) -> str | None:
    """The function that an output's values suggest, where no layer's facts say."""
    if not (values.is_finite.all() and values.min.min() >= 0 and values.max.max() <= 1):
        return None
    if units and units > 1 and (abs(values.mean * units - 1) < CLOSE).all():
        return "softmax"
    return "sigmoid" if len(values.steps) >= _FEWEST_STEPS and values.min.min() > 0 else None
