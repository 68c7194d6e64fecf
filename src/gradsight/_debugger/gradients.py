"""Commands on gradients, which go by the names of the forward pass."""

import math
from typing import Any

import click
import numpy as np
from rich.text import Text

from gradsight._core.errors import GradsightError
from gradsight._core.tensors import Array
from gradsight._rules.codes.no_gradient import where_it_vanishes
from gradsight._rules.evidence.step.breaks import why_no_gradient
from gradsight._rules.evidence.step.routes import mention
from gradsight._stats.neurons import Neurons
from .commands import View, coloured, columns, command
from .tensors import figure, printing_options, show_tensor
from .values import Found, own_gradient, split_index, value_of

_BAR = 40  # columns


def gradient_of(view: View, name: str) -> Found:
    if found := own_gradient(view, name):
        return found
    raise GradsightError(_why_missing(view, name))


def _why_missing(view: View, name: str) -> str:
    ops = view.ops
    if name not in ops.producers and all(op.layer != name for op in ops.ops.values()):
        return f"No gradient of {name!r} was captured. Ask about its layer, or about an op in lt."
    op = view.op(name)
    if op.is_backward:
        forward = f", for {op.differentiates!r}" if op.differentiates else ""
        return f"{name!r} is itself part of the backward pass{forward}. Print it with pt."
    if finding := why_no_gradient(ops, name if name in ops.producers else op.outputs[0]):
        place = f"\nAt: {finding.source}" if finding.source else ""
        return f"{finding.message}{place}\nFix: {finding.fix}"
    return (
        f"A gradient can reach {name!r}, but none was captured: the step needs none there, as "
        "before the first trained weight, or it lies in a loop or did not fit in memory."
    )


@command("grad")
@click.argument("name")
@printing_options
def grad(view: View, name: str, **how: Any) -> None:
    """Print the loss's gradient for a tensor, a layer or a weight, or for a slice."""
    name, pattern = split_index(view, name)
    show_tensor(view, gradient_of(view, name).at(pattern), **how)


@command("why")
@click.argument("name")
def why(view: View, name: str) -> None:
    """Explain a gradient that is missing or all zeros."""
    name = view.tensor_name(name)
    if not (found := own_gradient(view, name)):
        view.show(_why_missing(view, name))
    elif not (moments := found.moments).is_finite:
        view.show(f"{name!r} gets a gradient, with {moments.nans} NaN and {moments.infs} Inf.")
    elif moments.zeros < moments.size:
        view.show(f"{name!r} gets a gradient, of norm {figure(moments.norm)}.")
    else:
        view.show(f"{name!r} gets a gradient, but it is all zeros in this step.")
        tensor = name if name in view.ops.producers else view.op(name).outputs[0]
        if op := where_it_vanishes(view.ops, tensor):
            view.show(f"It vanishes at {mention(op)}.")


@command("neurons")
@click.argument("name")
@click.option("-r", "--reverse", is_flag=True, help="Put the smallest gradient first.")
def neurons(view: View, name: str, reverse: bool) -> None:
    """List a layer's neurons, the largest gradient first, and mark the dead ones."""
    name = view.tensor_name(name)
    if name in view.ops.weights:
        raise GradsightError(f"{name!r} is a weight. Name its layer, or an op's output.")
    axis = view.snapshot.feature_axis(name)
    outputs, size = _by_neuron(value_of(view, name), axis)
    gradients, gradient_size = _by_neuron(gradient_of(view, name), axis)
    marks = {
        "dead": outputs.zeros == size,
        "no gradient": gradients.zeros == gradient_size,
        "NaN or Inf": (outputs.finite < size) | (gradients.finite < gradient_size),
    }
    order = np.argsort(np.where(marks["NaN or Inf"], -np.inf, -gradients.rms), kind="stable")
    rows = [("neuron", "gradient rms", "gradient mean", "output mean", "zeros", "")]
    for i in order[::-1] if reverse else order:
        rms, mean, output = (figure(x[i]) for x in (gradients.rms, gradients.mean, outputs.mean))
        mark = ", ".join(word for word, marked in marks.items() if marked[i])
        rows.append((str(i), rms, mean, output, f"{outputs.zeros[i]}/{size}", mark))
    heading, *lines = map(Text, columns(rows))
    heading.stylize("bold")
    for line in lines:
        line.highlight_words(marks, "red")
    dead = f"{marks['dead'].sum()} of {len(order)} on axis {axis} gave 0 for the whole batch."
    view.show(heading, *lines, dead)


def _by_neuron(found: Found, axis: int) -> tuple[Neurons, int]:
    """The statistics, and how many elements each neuron has."""
    if found.summary and (kept := found.summary.neurons):
        return kept, found.moments.size // len(kept.mean)
    if found.summary:
        raise GradsightError(
            f"{found.title} did not fit in memory, and has statistics only as a whole. Name a "
            "layer, or raise the limit with memory= or --memory."
        )
    values = found.numbers
    if not (values.ndim and values.size):
        raise GradsightError(f"{found.title} has shape {values.shape}, so no neurons. Use pt.")
    block = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis], 1)
    return Neurons.of(block), len(block)


@command("hist")
@click.argument("name")
@click.option("-g", "--gradient", is_flag=True, help="Of its gradient.")
@click.option("-b", "--bins", type=click.IntRange(1, 1000), default=16, show_default=True)
def hist(view: View, name: str, gradient: bool, bins: int) -> None:
    """Draw a histogram of a tensor or of its gradient."""
    name, pattern = split_index(view, name)
    found = (gradient_of(view, name) if gradient else value_of(view, name)).at(pattern)
    moments = found.moments
    lines = []
    if moments.finite:
        edges, counts = _binned(found, bins)
        bars = ("#" * math.ceil(_BAR * count / counts.max()) for count in counts)
        ends = [figure(edge) for edge in edges]
        rows = zip(ends[:-1], ends[1:], map(str, counts), bars, strict=True)
        lines = columns([("from", "to", "count", ""), *rows])
    if found.summary:
        lines.append("The values did not fit in memory. The counts are estimates, in uneven bins.")
    tally = f"{moments.size} values: {moments.zeros} zero, {moments.nans} NaN, {moments.infs} Inf."
    view.show(Text(found.title, "bold"), *lines, tally)


def _binned(found: Found, bins: int) -> tuple[Array, Array]:
    moments = found.moments
    if moments.min == moments.max:
        return np.array([moments.min, moments.max]), np.array([moments.finite])
    if found.summary:
        edges, counts = found.summary.histogram.with_edges(moments.min, moments.max)
        starts = np.arange(0, len(counts), math.ceil(len(counts) / bins))
        return np.append(edges[starts], edges[-1]), np.add.reduceat(counts, starts)
    share = np.linspace(0, 1, bins + 1)  # of the way, since max - min may overflow
    edges = np.unique(moments.min * (1 - share) + moments.max * share)
    values = found.numbers[np.isfinite(found.numbers)].astype(np.float64)
    return edges, np.histogram(values, edges)[0]


@command("check")
def check(view: View) -> None:
    """Run the rules of gradsight check on this step."""
    view.show(*coloured(view.stop.check()))
