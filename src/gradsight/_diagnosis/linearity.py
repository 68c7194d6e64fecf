"""linear-stack: layers that follow each other with no non-linearity, and so act as one."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise

from gradsight._checks.linearity import JUNCTIONS
from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._core.tensors import INPUT, OUTPUT
from gradsight._core.walk import reachable
from gradsight._diagnosis.history import History
from gradsight._diagnosis.progress import progress
from gradsight._diagnosis.wiring import Wiring, role_of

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


def linear_stack(history: History) -> Iterator[Finding]:
    wiring = Wiring(history)
    if not wiring.names:
        history.skip("linear-stack", "no activation is recorded")
    chains: dict[str, list[str]] = {}  # by their last layer
    for layer in wiring.names:
        if _is_plain(wiring, layer):
            before = _feeder(history, wiring, layer)
            chains[layer] = [*(chains.pop(before, []) if before else []), layer]
    with_kernels = {layer for layer in list(wiring.weights) if wiring.kernels(layer)}
    for chain in chains.values():
        idle = sum(not _is_bottleneck(history, wiring, *pair) for pair in pairwise(chain))
        if not idle:
            continue
        is_whole = set(chain) == with_kernels and _is_first(wiring, chain[0])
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


def _is_plain(wiring: Wiring, layer: str) -> bool:
    return bool(_PLAIN.fullmatch(wiring.type(layer)) and wiring.kernels(layer))


def _feeder(history: History, wiring: Wiring, layer: str) -> str | None:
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
        if _is_plain(wiring, name):
            return name
        if not (wiring.is_reshape(name) or _LINEAR.fullmatch(wiring.type(name))):
            break
    return None


def _is_first(wiring: Wiring, layer: str) -> bool:
    """Whether no layer comes before, not even a frozen one."""
    earlier = reachable(wiring.sources(layer), wiring.sources)
    return all(
        role_of(name) == INPUT
        or wiring.is_reshape(name)
        or wiring.type(name) in ("Rescaling", "Normalization", "Dropout")
        for name in earlier
    )


def _is_bottleneck(history: History, wiring: Wiring, first: str, second: str) -> bool:
    """A narrow middle limits the rank, which one layer would not do."""
    shape = history.shape(wiring.kernels(first)[0]) or ()
    units = shape[0 if history.framework == "torch" else -1]
    is_narrowing = units < math.prod(shape) / units
    return is_narrowing and bool(wiring.values(first).count[0] < wiring.values(second).count[0])
