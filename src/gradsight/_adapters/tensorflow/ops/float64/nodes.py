"""Reads and edits the nodes of a GraphDef, or of one of its functions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from gradsight._core.walk import reachable
from ... import compat
from ...graph.wiring import called_functions

Node = Any  # a NodeDef
Recipe = Callable[..., Sequence[Any]]  # from a node's inputs to its outputs, in ordinary ops


def new_node(name: str, op_type: str, inputs: Iterable[str] = (), **attributes: Any) -> Node:
    values = compat.attr_values(op_type, attributes)
    return tf.compat.v1.NodeDef(name=name, op=op_type, input=inputs, attr=values)


def node_of(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def plain(tensor: str) -> str:
    return tensor.removesuffix(":0")


def dtypes(node: Node, formals: Iterable[Any]) -> list[int]:
    """The dtype of each tensor that these inputs or outputs of the op's definition stand for."""
    found: list[int] = []
    for formal in formals:
        if formal.type_list_attr:
            found += node.attr[formal.type_list_attr].list.type
        else:
            count = node.attr[formal.number_attr].i if formal.number_attr else 1
            found += [formal.type or node.attr[formal.type_attr].type] * count
    return found


def called(nodes: Iterable[Node], library: dict[str, Any]) -> list[Any]:
    """The functions that these nodes call, at any depth."""

    def callees(callers: Iterable[Node]) -> list[str]:
        named = (name for node in callers for name in (node.op, *called_functions(node)))
        return [name for name in named if name in library]  # an op's type can be a function

    names = reachable(callees(nodes), lambda name: callees(library[name].node_def))
    return [library[name] for name in names]


def in_loops(nodes: Sequence[Node]) -> set[str]:
    """The nodes between an Enter and its Exit, which can be neither fed nor fetched."""
    sources = {node.name: [node_of(each) for each in node.input] for node in nodes}
    types = {node.name: node.op.removeprefix("Ref") for node in nodes}
    depths: dict[str, int] = {}
    for name in reachable(sources, lambda n: () if types[n] == "NextIteration" else sources[n]):
        outer = max((depths.get(source, 0) for source in sources[name]), default=0)
        depths[name] = outer + (types[name] == "Enter") - (types[name] == "Exit")
    return {name for name, depth in depths.items() if depth or types[name] == "NextIteration"}


class Body:
    """A list of nodes, in which one can give way to several."""

    def __init__(self, nodes: Any, is_function: bool) -> None:
        self._nodes, self._is_function = nodes, is_function
        self._added: list[Node] = []
        self.moved: dict[str, str] = {}  # where the outputs of replaced nodes now are

    def replace(self, node: Node, input_types: Sequence[Any], recipe: Recipe) -> None:
        """Put the recipe's ops in the node's place. Its name stays, for those that wait for it."""
        given = [each for each in node.input if not each.startswith("^")]
        controls = [each for each in node.input if each.startswith("^")]
        with tf.Graph().as_default() as scratch:
            inputs = [tf.compat.v1.placeholder(dtype) for dtype in input_types]
            results = recipe(*inputs)

        def renamed(op: Any) -> str:
            return f"{node.name}/in_float64/{op.name}"

        def reference(tensor: Any) -> str:
            return self._outputs(tensor.op.node_def, renamed(tensor.op))[tensor.value_index]

        for op in scratch.get_operations():
            if op.type == "Placeholder":
                source = given.pop(0)
                part = new_node(renamed(op), "Identity", [source, *controls], T=op.outputs[0].dtype)
            else:
                part = tf.compat.v1.NodeDef(name=renamed(op), op=op.type, attr=op.node_def.attr)
                # Waiting for an input puts a constant in the same loop or branch.
                anchor = [f"^{renamed(each.op)}" for each in inputs[:1]]
                part.input.extend([reference(each) for each in op.inputs] or anchor)
            self._added.append(part)
        self.moved.update(zip(self._outputs(node, node.name), map(reference, results), strict=True))
        node.CopyFrom(new_node(node.name, "NoOp", [f"^{renamed(x.op)}" for x in results[:1]]))

    def finish(self) -> None:
        self._nodes.extend(self._added)
        if self.moved:
            for node in self._nodes:
                node.input[:] = [self.find(each) for each in node.input]

    def find(self, tensor: str) -> str:
        return self.moved.get(tensor if self._is_function else plain(tensor), tensor)

    def _outputs(self, node: Node, name: str) -> list[str]:
        formals = compat.op_definition(node.op).output_arg
        if self._is_function:
            return [f"{name}:{f.name}:{i}" for f in formals for i in range(len(dtypes(node, [f])))]
        return [plain(f"{name}:{i}") for i in range(len(dtypes(node, formals)))]
