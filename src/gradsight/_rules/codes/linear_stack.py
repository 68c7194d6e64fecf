"""linear-stack: layers that follow each other with no non-linearity, and so act as one."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._core.tensors import INPUT, OUTPUT
from gradsight._core.walk import reachable
from gradsight._rules.evidence.run.history import History
from gradsight._rules.evidence.run.progress import progress
from gradsight._rules.evidence.run.wiring import Wiring, role_of
from gradsight._rules.evidence.step.case import Case
from gradsight._rules.evidence.step.dataflow import Dataflow, WeightedOp, is_batch_norm, place
from gradsight._rules.registry import Rule

RULE = Rule("linear-stack")

# One idle junction is often a projection that was meant. This many in a row are not.
JUNCTIONS = 2
# Layers that are built as factors or projections of something larger.
_FACTORS = ("Depthwise", "Separable", "Attention", "LSTM", "GRU", "RNN")

_PLAIN = re.compile(r"Dense|(Lazy)?Linear|(Batch)?MatMul(V\d)?|Conv(Transpose)?\d[dD](Transpose)?")
# Linear in a single input. Dropout counts, as it is at test time.
_LINEAR = re.compile(
    r"(Spatial)?Dropout(\d[dD])?|(Fused)?BatchNorm.*|.*(Avg|Average)Pool.*|Activation"
    r"|BiasAdd|Add|AddV2|Mul|RealDiv"
)
_CURES = {
    "keras": "Give each but the last of them an activation, such as activation='relu'.",
    "torch": "Put an activation, such as nn.ReLU(), after each but the last of them.",
}


@RULE.on_step(140)
def in_step(case: Case) -> Iterator[Finding]:
    flow = Dataflow(case.ops)
    layers = {each.result: each for each in flow.weighted_ops if _is_plain(each)}
    chains: dict[WeightedOp, list[WeightedOp]] = {}  # by their last layer
    for layer in layers.values():
        before = _feeder(flow, layer, layers)
        chains[layer] = [*(chains.pop(before, [before]) if before else []), layer]
    every_weight = {flow.original(each.parameter) for each in flow.weighted_ops}
    reported = set()
    for chain in chains.values():
        idle = sum(not _is_bottleneck(flow, *pair) for pair in pairwise(chain))
        weights = tuple(flow.original(each.parameter) for each in chain)
        if not idle or weights in reported:
            continue
        reported.add(weights)
        is_whole = set(weights) == every_weight and _is_first(flow, chain[0].operand)
        names = [place(each.op) for each in chain]
        yield Finding(
            "linear-stack",
            "warning" if is_whole or idle >= JUNCTIONS else "note",
            names[0],
            f"{listing(names)} have no non-linearity between them, so they compute no more than "
            "one layer could." + " The whole network is linear." * is_whole,
            "Put an activation, such as relu, after each but the last of them.",
            source=chain[0].op.source,
        )


def _is_plain(layer: WeightedOp) -> bool:
    is_factor = any(word in (layer.op.layer_type or "") for word in _FACTORS)
    return layer.op.role in ("product", "convolution") and not is_factor


def _feeder(flow: Dataflow, layer: WeightedOp, layers: dict[str, WeightedOp]) -> WeightedOp | None:
    """The layer whose output this one takes through linear ops only, and has to itself."""
    path = reachable([layer.operand], lambda tensor: _linear_sources(flow, tensor))
    starts = [tensor for tensor in path if not _linear_sources(flow, tensor)]
    before = layers.get(starts[0]) if len(starts) == 1 else None
    if before is None or flow.original(before.parameter) == flow.original(layer.parameter):
        return None
    allowed = {layer.op, *(flow.ops.producers[tensor] for tensor in path)}
    return before if all(op in allowed for each in path for op in flow.users(each)) else None


def _linear_sources(flow: Dataflow, tensor: str) -> Sequence[str]:
    """What the tensor is a linear function of. Dropout counts as linear, as it is at test time."""
    op = flow.ops.producers[tensor]
    sources = [each for each in op.inputs if each in flow.data]
    if is_batch_norm(op) or op.role in ("copy", "add", "subtract", "negate", "mean", "sum"):
        return sources
    if op.role == "multiply":
        return sources if len(sources) == 1 else ()
    if op.role == "divide":
        return sources if op.inputs[1] not in flow.data else ()
    return sources if op.role == "select" and op.inputs[0] not in flow.data else ()


def _is_first(flow: Dataflow, operand: str) -> bool:
    """Whether no layer comes before, not even a frozen one."""
    roles = {flow.ops.producers[each].role for each in flow.ops.upstream([operand])}
    return roles.isdisjoint(("product", "convolution", "call"))


def _is_bottleneck(flow: Dataflow, first: WeightedOp, second: WeightedOp) -> bool:
    """A narrow middle limits the rank, which one layer would not do."""
    return flow.size(first.result) < min(flow.size(first.operand), flow.size(second.result))


@RULE.on_run(190)
def in_run(history: History) -> Iterator[Finding]:
    wiring = Wiring(history)
    if not wiring.names:
        history.skip("linear-stack", "no activation is recorded")
    chains: dict[str, list[str]] = {}  # by their last layer
    for layer in wiring.names:
        if _is_plain_layer(wiring, layer):
            before = _feeding_layer(history, wiring, layer)
            chains[layer] = [*(chains.pop(before, []) if before else []), layer]
    with_kernels = {layer for layer in list(wiring.weights) if wiring.kernels(layer)}
    for chain in chains.values():
        idle = sum(not _is_narrow_layer(history, wiring, *pair) for pair in pairwise(chain))
        if not idle:
            continue
        is_whole = set(chain) == with_kernels and _is_first_layer(wiring, chain[0])
        yield Finding(
            "linear-stack",
            progress(history).severity if is_whole or idle >= JUNCTIONS else "note",
            chain[0],
            f"{listing(chain)} have no non-linearity between them, so they compute no more than "
            "one layer could."
            + " The whole network is linear." * is_whole
            + f" {progress(history)}",
            _CURES.get(history.framework, "Apply tf.nn.relu after each but the last of them."),
            int(wiring.values(chain[0]).steps[0]),
        )


def _is_plain_layer(wiring: Wiring, layer: str) -> bool:
    return bool(_PLAIN.fullmatch(wiring.type(layer)) and wiring.kernels(layer))


def _feeding_layer(history: History, wiring: Wiring, layer: str) -> str | None:
    """The layer whose output this one takes through linear steps only, and has to itself."""
    name = layer
    for _ in wiring.names:
        if len(sources := wiring.sources(name)) != 1:
            break
        name = sources[0]
        # A model's or a container's output lists its inputs, and is no second user.
        users = [user for user in wiring.users[name] if role_of(user) != OUTPUT]
        is_bent = wiring.function(name) not in (None, "linear") or "then" in history.facts(name)
        if is_bent or len(users) > 1:
            break
        if _is_plain_layer(wiring, name):
            return name
        if not (wiring.is_reshape(name) or _LINEAR.fullmatch(wiring.type(name))):
            break
    return None


def _is_first_layer(wiring: Wiring, layer: str) -> bool:
    """Whether no layer comes before, not even a frozen one."""
    earlier = reachable(wiring.sources(layer), wiring.sources)
    return all(
        role_of(name) == INPUT
        or wiring.is_reshape(name)
        or wiring.type(name) in ("Rescaling", "Normalization", "Dropout")
        for name in earlier
    )


def _is_narrow_layer(history: History, wiring: Wiring, first: str, second: str) -> bool:
    """A narrow middle limits the rank, which one layer would not do."""
    shape = history.shape(wiring.kernels(first)[0]) or ()
    units = shape[0 if history.framework == "torch" else -1]
    is_narrowing = units < math.prod(shape) / units
    return is_narrowing and bool(wiring.values(first).count[0] < wiring.values(second).count[0])
