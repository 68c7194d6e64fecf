"""Turns one call of an aten op into a node, which can be run again on other inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradsight._capture.op_log import Node, Value
from gradsight._core.ops import Spec
from .. import compat
from . import roles
from .versions import Layout, read_back

_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_SETTINGS = (int, float, str, type(None), torch.dtype, torch.device)
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias")


@dataclass(frozen=True)
class _Input:
    place: int


@dataclass(frozen=True)
class _Blank:
    """A tensor that the op only overwrites."""

    shape: tuple[int, ...]
    dtype: Any
    device: Any


def type_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def tensors_in(structure: Any) -> list[Any]:
    if isinstance(structure, torch.Tensor):
        return [structure]
    if type(structure) in (list, tuple):
        return [tensor for each in structure for tensor in tensors_in(each)]
    if isinstance(structure, _SETTINGS):
        return []
    return [each for each in compat.leaves_of(structure) if isinstance(each, torch.Tensor)]


def _mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    """An aten op's argument is one thing, or a flat list."""
    return (
        list(map(function, argument)) if isinstance(argument, list | tuple) else function(argument)
    )


def written(op: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """The tensors whose elements the op changes."""
    if torch.Tag.inplace_view in op.tags:
        return []
    return tensors_in([arguments.get(name) for name in compat.written_arguments(op)])


def results(op: Any, arguments: Mapping[str, Any], returned: Any) -> list[Any]:
    """The tensors that the op returned, then the others that it changed."""
    found = [*tensors_in(returned), *written(op, arguments)]
    return list({id(tensor): tensor for tensor in found}.values())


def node_for(op: Any, arguments: Mapping[str, Any], read: Callable[[Any], Value]) -> Node:
    """The op's node, without outputs. Call it before the op, which may overwrite its inputs."""
    kind = type_of(op)
    role, inputs, template = roles.role_of(kind, arguments), list[Value](), dict(arguments)

    def as_input(given: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            return given
        inputs.append(read(given))
        return _Input(len(inputs) - 1)

    def as_blank(given: Any) -> Any:
        return _Blank(tuple(given.shape), given.dtype, given.device)

    for name in roles.in_rules_order(kind, list(arguments)):
        given = arguments[name]
        if role in _ARITHMETIC and name == "other" and isinstance(given, int | float):
            inputs.append(Value(Spec((), type(given).__name__), np.array(given), is_literal=True))
        elif role != "constant":
            is_blank = name == "self" and roles.ignores_first(kind, role)
            is_blank |= name == "out" and name in compat.written_arguments(op)
            template[name] = _mapped(as_blank if is_blank else as_input, given)
    settings = {name: each for name, each in arguments.items() if not tensors_in(each)}
    if role in ("subtract", "squared_difference"):
        inputs = _before_broadcasting(inputs)
    if role in ("constant", "random", "shape"):
        return Node(kind, role, inputs, None, settings)
    if kind.removesuffix("_") == "as_strided":
        given = arguments["self"]
        offset = settings.get("storage_offset", given.storage_offset())
        wanted = Layout(settings["size"], settings["stride"], offset)
        return Node(kind, role, inputs, read_back([Layout.of(given)], wanted), settings)
    if kind in _RESHAPES and "size" in settings:  # other inputs may lie differently in memory
        return Node(kind, role, inputs, lambda x: [x.reshape(settings["size"])], settings)
    return Node(kind, role, inputs, _again(op, template), settings)


def _before_broadcasting(inputs: list[Value]) -> list[Value]:
    """A loss expands prediction and target first, which hides that their shapes differ."""
    plain = [x.node.inputs[0] if x.node and x.node.type == "expand" else x for x in inputs]
    if plain == inputs:
        return inputs
    shapes: list[Any] = [each.spec.shape for each in (*plain, *inputs)]
    is_implied = np.broadcast_shapes(*shapes[: len(plain)]) == np.broadcast_shapes(*shapes)
    return plain if is_implied else inputs


def _again(op: Any, template: Mapping[str, Any]) -> Callable[..., list[Any]]:
    def run(*inputs: Any) -> list[Any]:
        floats = (each.dtype for each in inputs if each.is_floating_point())
        precision = next(floats, torch.float64)

        def fill(given: Any) -> Any:
            if isinstance(given, _Blank):
                dtype = precision if given.dtype.is_floating_point else given.dtype
                return torch.zeros(given.shape, dtype=dtype, device=given.device)
            if isinstance(given, torch.dtype) and given.is_floating_point:
                return precision
            return inputs[given.place] if isinstance(given, _Input) else given

        arguments = {name: _mapped(fill, given) for name, given in template.items()}
        for name in arguments.keys() & compat.written_arguments(op):
            arguments[name] = _mapped(lambda x: x if x is None else x.clone(), arguments[name])
        return results(op, arguments, op(**arguments))

    return run
