"""shape-broadcast: a loss that compares each prediction with every target."""

import math
from collections.abc import Iterator

import numpy as np

from gradsight._core.facts import LossFacts
from gradsight._core.tensors import OUTPUT, TARGET
from ..evidence.run.progress import levels, progress
from ..evidence.run.wiring import Wiring
from ..evidence.step.dataflow import Dataflow
from ..evidence.step.pairings import pairings
from ..registry import Case, Findings, History, Rule

RULE = Rule("shape-broadcast", explains=["penalty-dominates", "stuck"])

# Compared with every target, an output has a gradient that follows from its own value alone. With
# a squared error the two lie on a line, to within float32's rounding of the gradient. With other
# losses they lie on a rising curve. A sound loss leaves them uncorrelated, or opposed.
_ROUNDING, _FOLLOWS, _NEARLY_ALWAYS = 3e-6, 0.55, 0.85
# A model that has yet to learn may follow too. So its outputs must have shrunk to this share of
# their spread, or the loss have settled: its last quarter sheds under this share of its whole fall.
_SHRUNK, _SETTLED = 0.5, 0.05
_FEWEST_STEPS, _FEWEST_EXAMPLES = 8, 4  # two points always lie on a line
# The targets' own spread then stays in the loss, whatever the outputs. It must be this share
# of it, given a line and given a curve.
_FLOOR, _CLEAR_FLOOR = 0.01, 0.25

_DIFFERENCES = ("subtract", "squared_difference")

Evidence = Iterator[tuple[str, str]]  # the place, and what shows there

_ELEMENTWISE = ("add", "subtract", "multiply", "divide", "squared_difference")


@RULE.on_run(10)
def in_run(history: History) -> Findings:
    wiring = Wiring(history)
    if not (wiring.ends(OUTPUT) or wiring.ends(TARGET)) and not history.facts.framework.records_ops:
        history.skip(RULE.code, "the model's output is not recorded")
    for search in (_in_losses, _in_ops, _in_gradients):
        for name, evidence in search(history, wiring):
            squeeze = history.wording.squeeze
            yield RULE.finding(
                "error",
                name,
                f"{evidence} So predictions are compared with targets that are not their own, "
                "and the best that they can do is an average.",
                f"Give both the same shape before the loss. For (n, 1) against (n,), use {squeeze} "
                "or reshape the targets to (-1, 1).",
                int(wiring.values(name).steps[0]),
            )
            return


def _in_losses(history: History, wiring: Wiring) -> Evidence:
    for target in wiring.ends(TARGET):
        facts, shape = history.facts.of(target, LossFacts), history.shape(target)
        if facts.broadcast:
            outputs = wiring.ends(OUTPUT)
            against = (
                f" against outputs of {history.shape(outputs[0])}" if len(outputs) == 1 else ""
            )
            yield target, f"The loss broadcasts targets of shape {shape}{against}."
        elif facts.loss_kind in ("distance", "binary"):
            for source in wiring.sources(target)[:1]:
                sizes = {wiring.values(each).count[0] for each in (source, target)}
                # Class numbers against a softmax call for another loss, not for another shape.
                if len(sizes) > 1 and wiring.function(source) != "softmax":
                    shapes = f"{shape} against {source!r}, of shape {history.shape(source)}"
                    yield target, f"The loss broadcasts targets of shape {shapes}."


def _in_ops(history: History, wiring: Wiring) -> Evidence:
    """A session records the op that makes n by n out of two times n."""
    for name in wiring.names:
        shape, sources = history.shape(name), wiring.sources(name)
        if len(shape) < 2 or shape[0] < 2 or shape[:2] != (shape[0],) * 2:
            continue
        has_target = TARGET in sources and len(sources) == 2
        if wiring.role(name) in _DIFFERENCES:
            is_comparison = has_target or (len(sources) == 1 and TARGET not in wiring.names)
        else:
            is_comparison = has_target and wiring.role(name) in ("multiply", "sigmoid_loss")
        shapes = [history.shape(source) for source in sources]
        if is_comparison and all(math.prod(s) * shape[0] == math.prod(shape) for s in shapes):
            given = " and ".join(
                f"{n!r} of shape {s}" for n, s in zip(sources, shapes, strict=True)
            )
            yield name, f"{name!r} has the shape {shape}, from {given}."


def _in_gradients(history: History, wiring: Wiring) -> Evidence:
    """A loss written by hand shows only in the gradient that it sends back."""
    if wiring.ends(TARGET) or len(history.description.first_steps) > 1:  # a GAN's are constant
        return
    loss = history.scalar("loss")
    for name in wiring.ends(OUTPUT):
        shape, gradient = history.shape(name) or (0,), history.series(name, "activation_grad")
        if gradient is None or math.prod(shape) != shape[0] or shape[0] < _FEWEST_EXAMPLES:
            continue
        known = np.isfinite(gradient.cosine) & np.isin(gradient.steps, loss.steps)
        gradient = gradient.where(known & (gradient.count >= _FEWEST_EXAMPLES))
        if len(gradient.steps) < _FEWEST_STEPS:
            continue
        output = wiring.values(name)
        output = output.where(np.isin(output.steps, gradient.steps))
        losses = loss.values[np.searchsorted(loss.steps, gradient.steps)]
        # What a squared error would lose if every output were at its own minimum.
        removable = gradient.norm**2 * output.std / (2 * gradient.std)
        floor = np.median((1 - removable / abs(losses))[-_FEWEST_STEPS:])
        scatter = gradient.std * np.sqrt(np.maximum(1 - gradient.cosine**2, 0))
        is_line = (scatter <= _ROUNDING * gradient.rms) & (gradient.cosine > 0)
        # A line fitted to points on a line has errors on a line too.
        is_exact = is_line.mean() >= _NEARLY_ALWAYS and _size(history) > 2
        has_shrunk = np.median(output.std[-_FEWEST_STEPS:]) < _SHRUNK * output.std.max()
        follows = (gradient.cosine > _FOLLOWS).mean() >= _NEARLY_ALWAYS
        is_curve = follows and (has_shrunk or _has_settled(history))
        if (is_exact and floor > _FLOOR) or (is_curve and floor > _CLEAR_FLOOR):
            yield (
                name,
                f"The gradient at {name}, of shape {shape}, follows from each output's own value "
                f"(correlation {np.median(gradient.cosine):.4f}), and not from that example's "
                "target. That is what a loss does when it broadcasts (n, 1) against (n,).",
            )


def _has_settled(history: History) -> bool:
    went = progress(history)
    if went.outcome != "improving":
        return False
    *_, before, last = levels(went.curve.values, 4)
    return bool(before - last < _SETTLED * (went.first - went.last))


def _size(history: History) -> int:
    return sum(math.prod(history.shape(name)) for name in history.names("weight"))


@RULE.on_step(20, despite_non_finite=True)
def in_step(case: Case) -> Findings:
    flow = case.flow
    distances = {each.op for each in pairings(flow) if each.loss == "distance"}
    spoilt: set[str] = set()
    reported = set()
    for op in flow.forward:
        result = op.outputs[0]
        if op.role not in _ELEMENTWISE or len(op.inputs) != 2 or result in flow.inner:
            continue
        prediction, target = op.inputs if op.inputs[0] in flow.learned else op.inputs[::-1]
        if result in spoilt or prediction not in flow.learned or target in flow.learned:
            continue
        # One prediction that is held to several targets at once can only give their mean.
        is_outnumbered = op in distances and _is_column_of(flow, prediction, target)
        shapes = flow.shape(prediction), flow.shape(target)
        # A fused loss has reduced its result already.
        joint = (
            np.broadcast_shapes(*shapes) if op.role == "squared_difference" else flow.shape(result)
        )
        if not (is_outnumbered or _is_crossed(flow, prediction, target, math.prod(joint))):
            continue
        spoilt |= flow.ops.downstream([result])
        if (op.source, shapes) not in reported:
            reported.add((op.source, shapes))
            yield RULE.finding(
                "error",
                op.name,
                f"A prediction of shape {shapes[0]} meets a target of shape {shapes[1]}, and they "
                f"broadcast to {joint}. Each prediction is paired with many targets, "
                "so the model learns their average.",
                "Give the last layer one unit for each of the target's columns."
                if is_outnumbered
                else f"Give both one shape: reshape the target to {(-1, *shapes[0][1:])}.",
                source=op.source,
            )


def _is_column_of(flow: Dataflow, prediction: str, target: str) -> bool:
    narrow, wide = flow.shape(prediction), flow.shape(target)
    is_given = flow.maker(target).role == "input" and flow.original(target) not in flow.inner
    return is_given and len(wide) == 2 and wide[1] > 1 and narrow == (wide[0], 1)


def _is_crossed(flow: Dataflow, prediction: str, target: str, pairs: int) -> bool:
    """Whether two lists of the same things gave a table of all their pairs, by accident."""
    low, high = sorted((prediction, target), key=lambda each: len(flow.shape(each)))
    if not 1 < flow.size(low) == flow.size(high) < pairs:
        return False
    if len(flow.shape(low)) == len(flow.shape(high)):
        return False
    if prediction not in flow.data and flow.weighted_ops:
        return False
    if flow.shape(high)[-1] == 1:
        return True
    # a[:, None] - b is how distances between all pairs are written on purpose.
    op = flow.ops.producers[high]
    return op.role not in ("copy", "move") or len(flow.shape(op.inputs[0])) >= len(flow.shape(high))
