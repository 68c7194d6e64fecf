"""linear-stack: layers that follow each other with no non-linearity, and so act as one."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from gradsight._core.errors import listing
from gradsight._core.framework import Wording
from gradsight._core.tensors import INPUT, OUTPUT
from gradsight._core.walk import reachable
from ..evidence.run.progress import progress
from ..evidence.run.wiring import Wiring, end_of
from ..evidence.step.dataflow import Dataflow, is_batch_norm, place
from ..registry import Case, Finding, Findings, History, Rule, Severity

RULE = Rule("linear-stack")

# One idle junction is often a projection that was meant. This many in a row are not.
_JUNCTIONS = 2
_PLAIN = ("product", "convolution")
_FACTORED = ("separable", "attention", "recurrent")  # built as factors of something larger
# Dropout and batch normalisation count, as they are linear at test time.
_LINEAR = (
    "copy",
    "add",
    "subtract",
    "negate",
    "mean",
    "sum",
    "batch_norm",
    "dropout",
    "activation",
)

Neighbours = Callable[[str], Sequence[str]]


class _Layer(NamedTuple):
    """A plain product or convolution with a weight."""

    place: str
    operands: Sequence[str]
    result: str
    kernel: str
    narrows: bool
    size: int  # of its result


@RULE.on_step(140)
def in_step(case: Case) -> Findings:
    flow, ops = case.flow, case.ops
    layers = []
    for op, operand, parameter in flow.weighted_ops:
        if op.role in _PLAIN and op.layer_role not in _FACTORED:
            size, kernel = flow.size(op.name), flow.original(parameter)
            layers.append(
                _Layer(place(op), [operand], op.name, kernel, size < flow.size(operand), size)
            )

    def is_first(layer: _Layer) -> bool:
        return all(
            ops.producers[x].role not in (*_PLAIN, "call") for x in ops.upstream(layer.operands)
        )

    chains = _chains(
        layers, partial(_linear_inputs, flow), lambda x: [op.name for op in flow.users(x)]
    )
    kernels = {flow.original(each.parameter) for each in flow.weighted_ops}
    for first, finding in _judge(chains, kernels, is_first, case.wording):
        yield replace(finding, source=ops.producers[first].source)


@RULE.on_run(190)
def in_run(history: History) -> Findings:
    wiring, went = Wiring(history), progress(history)
    if not wiring.names:
        history.skip(RULE.code, "no activation is recorded")
    layers = []
    for name in wiring.names:
        if wiring.role(name) in _PLAIN and (kernels := wiring.kernels(name)):
            shape, size = history.shape(kernels[0]), int(wiring.values(name).count[0])
            units = shape[history.weight(kernels[0]).unit_axis or 0]
            layers.append(
                _Layer(name, wiring.sources(name), name, name, units**2 < math.prod(shape), size)
            )

    def is_first(layer: _Layer) -> bool:
        earlier = (x for x in reachable(layer.operands, wiring.sources) if end_of(x) != INPUT)
        return all(wiring.role(name) in ("copy", "rescaling", "dropout") for name in earlier)

    def users(name: str) -> list[str]:
        """A model's output lists its inputs, and is no second user. A function after it is one."""
        found = [user for user in wiring.users[name] if end_of(user) != OUTPUT]
        return ["a function"] if wiring.is_bent(name) else found

    chains = _chains(layers, partial(_linear_sources, wiring), users)
    with_kernels = {layer for layer in list(wiring.weights) if wiring.kernels(layer)}
    for first, finding in _judge(chains, with_kernels, is_first, history.wording):
        yield went.added_to(finding, step=int(wiring.values(first).steps[0]))


def _chains(
    layers: list[_Layer], linear_in: Neighbours, users: Neighbours
) -> Iterable[list[_Layer]]:
    """A layer extends a chain if it takes the last one's result through linear ops, and alone."""
    chains: dict[str, list[_Layer]] = {}  # by their last result
    for layer in layers:
        path = reachable(layer.operands, linear_in)
        starts = [tensor for tensor in path if not linear_in(tensor)]
        is_alone = {*path, layer.result}.issuperset(user for x in path for user in users(x))
        earlier = chains.get(starts[0], []) if len(starts) == 1 and is_alone else []
        is_linked = earlier and earlier[-1].kernel != layer.kernel
        chains[layer.result] = [*(chains.pop(starts[0]) if is_linked else []), layer]
    return {tuple(layer.kernel for layer in chain): chain for chain in chains.values()}.values()


def _judge(
    chains: Iterable[list[_Layer]],
    kernels: Collection[str],
    is_first: Callable[[_Layer], bool],
    wording: Wording,
) -> Iterator[tuple[str, Finding]]:
    """A finding for each chain that acts as one layer, with its first layer's result.

    `is_first` says whether no layer comes before a given one.
    """
    for chain in chains:
        # A narrow middle limits the rank, which one layer would not do.
        idle = sum(not (one.narrows and one.size < after.size) for one, after in pairwise(chain))
        if not idle:
            continue
        first = chain[0]
        is_whole = {layer.kernel for layer in chain} == kernels and is_first(first)
        message = (
            f"{listing(layer.place for layer in chain)} have no non-linearity between them, so "
            "they compute no more than one layer could."
        )
        if is_whole:
            message += " The whole network is linear."
        severity: Severity = "warning" if is_whole or idle >= _JUNCTIONS else "note"
        yield first.result, RULE.finding(severity, first.place, message, wording.add_activation)


def _linear_inputs(flow: Dataflow, tensor: str) -> Sequence[str]:
    """What an op's result is a linear function of."""
    op = flow.ops.producers[tensor]
    sources = [each for each in op.inputs if each in flow.data]
    is_linear = (
        op.role in _LINEAR
        or is_batch_norm(op)
        or (op.role == "multiply" and len(sources) == 1)
        or (op.role == "divide" and op.inputs[1] not in flow.data)
        or (op.role == "select" and op.inputs[0] not in flow.data)
    )
    return sources if is_linear else ()


def _linear_sources(wiring: Wiring, name: str) -> Sequence[str]:
    """The same of a recorded tensor, whose other inputs are not known."""
    is_linear = wiring.role(name) in (*_LINEAR, "multiply", "divide")
    return wiring.sources(name) if is_linear and len(wiring.sources(name)) == 1 else ()
