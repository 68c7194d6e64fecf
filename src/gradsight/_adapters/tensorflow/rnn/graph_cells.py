"""Recognises TensorFlow's own recurrent cells by the names of their weights and by their wiring."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight._core.walk import reachable
from ..graph.variables import Variable
from ..graph.wiring import CARRIERS, Edge, Op

_SUMS = ("Add", "AddV2")
_ACTIVATIONS = ("Tanh", "Sigmoid", "Relu")
_LSTM_GATES = ("input", "cell", "forget", "output")


@dataclass(frozen=True)
class CellCall:
    """One application of a cell: a step of an unrolled network, or the body of a loop."""

    name: str
    type: str
    product: Op  # the product with the kernel
    states: dict[str, Edge]  # by recorded name; empty where they cannot be told

    @property
    def gates(self) -> dict[str, tuple[str, ...]]:
        """The gates of each weight, in their order."""
        parts: dict[str, tuple[str, ...]] = {"": _LSTM_GATES if "LSTM" in self.type else ()}
        if self.type == "GRUCell":
            parts = {"gates/": ("reset", "update"), "candidate/": ("candidate",)}
        return {
            f"{self.name}/{part}{weight}": gates
            for part, gates in parts.items()
            for weight in ("kernel", "bias")
        }


def cell_calls(kernel: Variable, handle: Edge) -> Iterator[CellCall]:
    """The cells that use this variable, which is `handle` in the graph that they are in."""
    name, _, leaf = kernel.name.rpartition("/")
    if leaf != "kernel":
        return
    copies = reachable([handle], lambda e: (o for op in _users(e, *CARRIERS) for o in op.outputs))
    for product in (op for edge in copies for op in _users(edge, "MatMul")):
        summed = _follow(product.outputs[0], ("BiasAdd",))
        if summed is None or product.inputs[0].op.type != "ConcatV2":
            continue
        split = _follow(summed, ("Split",))
        if split is not None and len(split.op.outputs) == len(_LSTM_GATES):
            states = _lstm_states(name, split.op)
            basic = any(state.op.name.rpartition("/")[2].istitle() for state in states.values())
            yield CellCall(name, "BasicLSTMCell" if basic else "LSTMCell", product, states)
        elif name.endswith("/candidate"):
            name_of_cell = name.removesuffix("/candidate")
            h = _follow(summed, _ACTIVATIONS, ("Mul",), _SUMS)
            yield CellCall(name_of_cell, "GRUCell", product, {} if h is None else {name_of_cell: h})
        elif "basic_rnn_cell" in name:
            h = _follow(summed, _ACTIVATIONS)
            yield CellCall(name, "BasicRNNCell", product, {} if h is None else {name: h})


def _lstm_states(name: str, split: Op) -> dict[str, Edge]:
    def opened(gate: Edge) -> Edge | None:
        peeped = _follow(gate, _SUMS)
        return _follow(gate if peeped is None else peeped, ("Sigmoid",), ("Mul",))

    c, h = _follow(opened(split.outputs[0]), _SUMS), opened(split.outputs[3])
    if c is None or h is None:
        return {}
    scope = split.name.rpartition("/")[0] + "/"
    altered = (*_users(c, "Minimum"), *_users(h, "MatMul"))  # clipped, or projected
    return {} if any(op.name.startswith(scope) for op in altered) else {name: h, f"{name}:c": c}


def _users(edge: Edge, *types: str) -> list[Op]:
    """The forward ops of these types that take the tensor."""
    return [op for op in edge.consumers() if op.type in types and "_grad/" not in op.name]


def _follow(edge: Edge | None, *path: tuple[str, ...]) -> Edge | None:
    """The output at the end of the only chain of ops of these types."""
    for types in path:
        users = [] if edge is None else _users(edge, *types)
        edge = users[0].outputs[0] if len(users) == 1 else None
    return edge
