"""output-loss-mismatch: the model's last function, its loss and its targets do not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradsight._core.findings import Finding
from gradsight._core.ops import Op
from gradsight._core.tensors import OUTPUT, TARGET, Array
from gradsight._core.walk import reachable
from gradsight._rules.evidence.head import RANGES, Head, Loss, Span, Verdict, judge_head, loss_kind
from gradsight._rules.evidence.run.history import History, Series
from gradsight._rules.evidence.run.wiring import Wiring, role_of
from gradsight._rules.evidence.step.case import Case
from gradsight._rules.evidence.step.dataflow import Dataflow, place
from gradsight._rules.evidence.step.pairings import Pairing, pairings
from gradsight._rules.registry import Rule

RULE = Rule(
    "output-loss-mismatch",
    explains=["wrong-direction", "no-gradient", "penalty-dominates", "runaway"],
)

# Logits that stay within 0 and 1 for this many recorded steps are no logits.
_FEWEST_STEPS = 32
_CLOSE = 1e-3  # a sum of probabilities to 1, or a label to a whole number
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid", "Activation")
# Pairs of which the second undoes the first's confidence.
_TWICE = {("softmax", s) for s in ("softmax", "log_softmax", "sigmoid")} | {("sigmoid", "sigmoid")}
_GUARDS = ("Maximum", "Minimum", "ClipByValue", "Add", "AddV2")  # keep a logarithm from 0
Verdicts = Iterator[tuple[str, Verdict | None]]


@RULE.on_step(30, despite_non_finite=True)
def in_step(case: Case) -> Iterator[Finding]:
    flow = Dataflow(case.ops)
    says_logits = bool(case.first.facts.get(TARGET, {}).get("from_logits"))
    heads = [*_squashes(flow), *(_head(flow, each, says_logits) for each in pairings(flow))]
    found: dict[str, Finding] = {}
    for op, head in heads:
        verdict, name = judge_head(head, case.framework), place(op)
        if verdict and (name not in found or found[name].severity == "note"):
            message, fix, severity = verdict
            found[name] = Finding(
                "output-loss-mismatch", severity, name, message, fix, source=op.source
            )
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


def _head(flow: Dataflow, pairing: Pairing, says_logits: bool) -> tuple[Op, Head]:
    """The head in numbers, and the op to point at."""
    prediction = pairing.prediction
    activation = _activation(flow, prediction)
    bypassed = _bypassed(flow, prediction) if pairing.from_logits else None
    if activation in RANGES:
        bypassed = None
    shape = flow.shape(prediction)
    if pairing.op.role == "likelihood_loss":
        shape = flow.shape(pairing.op.inputs[0])[:2]  # its classes come second
    target = sums = None
    if pairing.target and not pairing.is_weighting:
        target = flow.value(flow.original(pairing.target))  # before any cast to integers
        rows = flow.value(pairing.target)
        if rows is not None and rows.ndim == 2 and rows.shape == shape:
            sums = rows.sum(axis=-1, dtype=float)
    head = Head(
        pairing.loss,
        bypassed.role if bypassed else activation,
        units=shape[-1] if len(shape) > 1 else None,
        from_logits=says_logits if bypassed else pairing.from_logits,
        is_bypassed=bypassed is not None,
        is_swapped=pairing.is_swapped,
        prediction=_span(flow.value(prediction)),
        target=_span(target),
        target_sums=_span(sums) if _is_by_rows(flow, pairing) else None,
        has_fractions=target is not None and bool((target.astype(float) % 1 > 0).any()),
    )
    return pairing.op if pairing.is_swapped else bypassed or _maker(flow, prediction), head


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
    return _maker(flow, sources[0]) if sources and "Dropout" in (op.layer_type or "") else op


def _bypassed(flow: Dataflow, logits: str) -> Op | None:
    """A layer's last activation, which the loss left out to work on the logits."""
    for tensor in flow.behind([logits], ("copy",)):
        for op in flow.ops.consumers[tensor]:
            if op.role in ("softmax", "sigmoid") and op.layer and op not in flow.users(tensor):
                return op
    return None


def _span(values: Array | None) -> Span | None:
    if values is None or not np.isfinite(values).all():
        return None
    return Span(float(values.min()), float(values.max()))


@RULE.on_run(20)
def in_run(history: History) -> Iterator[Finding]:
    wiring = Wiring(history)
    heads = list(_in_graph(history, wiring) if _is_graph(history) else _at_targets(history, wiring))
    if not heads:
        history.skip("output-loss-mismatch", "the loss is not one that gradsight knows")
    verdicts = [(name, judge_head(head, history.framework)) for name, head in heads]
    found = [(n, v) for n, v in (*_in_layers(history, wiring), *verdicts) if v is not None]
    # One head's fault may show in several ways.
    for name, verdict in sorted(found, key=lambda each: each[1].severity != "error")[:1]:
        step = int(wiring.values(name).steps[0])
        yield Finding(
            "output-loss-mismatch", verdict.severity, name, verdict.message, verdict.fix, step
        )


def _is_graph(history: History) -> bool:
    return history.framework == "tf.compat.v1"


def _in_layers(history: History, wiring: Wiring) -> Verdicts:
    """What is wrong under any loss."""
    for name in wiring.names:
        function, values = wiring.function(name), wiring.values(name)
        if (function == "softmax" and (values.min == 1).all()) or _is_lone_logit(history, name):
            yield name, judge_head(Head("distance", "softmax", units=1), history.framework)
        following = [wiring.function(u) for u in wiring.users[name] if wiring.type(u) in _SQUASHES]
        for second in (*following, history.facts(name).get("then")):
            if (function, second) in _TWICE:
                yield (
                    name,
                    Verdict(
                        f"The {function} of {name!r} goes through a {second} again. Scores from 0 "
                        "to 1 can never give a confident answer.",
                        f"Remove the first {function}. A loss on logits applies its own.",
                    ),
                )
        rows, units = shape if len(shape := history.shape(name) or ()) == 2 else (1, 1)
        is_last = role_of(name) == OUTPUT and function == "softmax"
        if is_last and 1 < rows != units and abs(values.mean[0] * rows - 1) < _CLOSE:
            yield (
                name,
                Verdict(
                    f"The softmax adds up to 1 over the {rows} examples of a batch, and not over "
                    f"the {units} classes.",
                    "Take it along the last axis.",
                ),
            )


def _is_lone_logit(history: History, name: str) -> bool:
    """Whether a softmax that the run does not show is taken over this one unit."""
    if history.facts(name).get("then") not in ("softmax", "log_softmax"):
        return False
    gradient = history.series(name, "activation_grad")
    return (history.shape(name) or ())[-1:] == (1,) and bool(gradient and not gradient.norm.any())


def _at_targets(history: History, wiring: Wiring) -> Iterator[tuple[str, Head]]:
    outputs = wiring.ends(OUTPUT)
    for target in wiring.ends(TARGET):
        facts = history.facts(target)
        if not (loss := loss_kind(facts.get("loss", ""))):
            continue
        from_logits = bool(facts.get("from_logits"))
        if sources := wiring.sources(target):
            yield _recorded_head(history, wiring, loss, from_logits, sources[0], target)
            continue
        # PyTorch names the function that the loss was given, but not the tensor.
        function = facts.get("prediction")
        if loss == "likelihood" and not (history.scalar("loss").values < 0).any():
            function = None  # log-probabilities by another route
        head = Head(loss, function, from_logits=from_logits)
        is_only = len(outputs) == len(wiring.ends(TARGET)) == 1
        shape = history.shape(outputs[0]) if is_only else None
        fitting = shape[:1] if shape and loss == "sparse" else shape
        if shape and len(shape) == 2 and history.shape(target) == fitting:
            head = replace(head, units=shape[1] if history.framework == "torch" else None)
        place = outputs[0] if is_only else target
        yield place, head if loss == "sparse" else _with_targets(head, wiring.values(target))


def _in_graph(history: History, wiring: Wiring) -> Iterator[tuple[str, Head]]:
    """A session's loss is a few ops, of which the first takes the prediction and the targets."""
    for name in wiring.names:
        kind, sources = wiring.type(name), wiring.sources(name)
        predictions = [source for source in sources if source != TARGET]
        if not predictions:
            continue
        prediction, target = predictions[0], TARGET if TARGET in sources else None
        if kind.endswith("SoftmaxCrossEntropyWithLogits"):
            loss: Loss = "sparse" if kind.startswith("Sparse") else "categorical"
            place, head = _recorded_head(history, wiring, loss, True, prediction, target)
            yield place, replace(head, is_swapped=sources[0] == TARGET)
        elif target and kind == "Mul" and "logistic_loss" in name:
            yield _recorded_head(history, wiring, "binary", True, prediction, target)
        elif target and kind == "Mul" and wiring.type(prediction) == "Log":
            path = reachable(
                wiring.sources(prediction)[:1],
                lambda each: wiring.sources(each)[:1] if _is_guard(wiring, each) else (),
            )
            if path and wiring.type(path[0]) != "Sub":  # the other half, log(1 - p)
                loss = "categorical" if wiring.function(path[0]) == "softmax" else "binary"
                yield _recorded_head(history, wiring, loss, False, path[0], target)
        elif target and kind in ("Sub", "SquaredDifference"):
            is_direct = _is_direct(wiring, name, prediction)
            yield _recorded_head(
                history, wiring, "distance", False, prediction, target if is_direct else None
            )


def _is_guard(wiring: Wiring, name: str) -> bool:
    return wiring.type(name) in _GUARDS and not wiring.weights[name]


def _is_direct(wiring: Wiring, difference: str, prediction: str) -> bool:
    """Whether the op is as large as it must be if the graph has not rescaled the targets."""
    result, ours, theirs = map(wiring.values, (difference, prediction, TARGET))
    gap = max(theirs.max[0] - ours.max[0], ours.min[0] - theirs.min[0], 0)
    least = gap if wiring.type(difference) == "Sub" else gap**2
    return bool(max(result.max[0], -result.min[0]) >= least * (1 - _CLOSE))


def _recorded_head(
    history: History, wiring: Wiring, loss: Loss, from_logits: bool, given: str, target: str | None
) -> tuple[str, Head]:
    name = wiring.behind_reshapes(given)
    values, shape = wiring.values(name), history.shape(given) or ()
    units = shape[-1] if len(shape) > 1 else None
    span = _recorded_span(values)
    function = wiring.function(name) or _apparent_function(values, units)
    head = Head(
        loss,
        function,
        units,
        from_logits,
        is_bypassed=f"{given}:logits" in wiring.names,
        prediction=span,
    )
    if target is None:
        return name, head
    labels = wiring.values(target)
    # A graph may have made one-hot rows of them.
    is_recoded = _is_graph(history) and loss != "sparse" and labels.count[0] != values.count[0]
    return name, head if is_recoded else _with_targets(head, labels)


def _apparent_function(values: Series, units: int | None) -> str | None:
    """Of an output that no layer's facts explain."""
    if not (values.is_finite.all() and values.min.min() >= 0 and values.max.max() <= 1):
        return None
    if units and units > 1 and (abs(values.mean * units - 1) < _CLOSE).all():
        return "softmax"
    return "sigmoid" if len(values.steps) >= _FEWEST_STEPS and values.min.min() > 0 else None


def _with_targets(head: Head, labels: Series) -> Head:
    if (span := _recorded_span(labels)) is None:
        return head
    labels = labels.where(labels.is_finite)
    if head.loss == "sparse":
        extremes = np.concatenate([labels.min, labels.max])
        has_fractions = bool((abs(extremes - extremes.round()) > _CLOSE).any())
        is_ignored = not has_fractions and span.high > (head.units or math.inf)  # as 255 often is
        return head if is_ignored else replace(head, target=span, has_fractions=has_fractions)
    total = float(labels.mean.mean()) * (head.units or 0)
    return replace(head, target=span, target_sums=Span(total, total))


def _recorded_span(values: Series) -> Span | None:
    values = values.where(values.is_finite)
    return Span(float(values.min.min()), float(values.max.max())) if len(values.steps) else None
