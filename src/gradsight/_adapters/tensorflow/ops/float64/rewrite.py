"""Rewrites a GraphDef to compute in float64, with the same random draws every time."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import tensorflow as tf

from gradsight._core.errors import GradsightError
from ... import compat
from . import recipes
from .nodes import Body, Node, called, dtypes


def _table(*pairs: tuple[Any, Any]) -> dict[int, int]:
    return {old.as_datatype_enum: new.as_datatype_enum for old, new in pairs}


_SINGLE = _table((tf.float16, tf.float32), (tf.bfloat16, tf.float32))
_DOUBLE = _table(
    *((dtype, tf.float64) for dtype in (tf.float16, tf.bfloat16, tf.float32)),
    (tf.complex64, tf.complex128),
)
_BOUND_TO_DTYPES = ("Bitcast", "DecodeRaw", "PyFunc", "PyFuncStateless", "EagerPyFunc")
_SIDE_EFFECTS = re.compile(r"Assert|PrintV2|WriteFile|Save(V2)?|Write\w*Summary")


def widen(graph: Any) -> tuple[Body, list[str]]:
    """Rewrite in place. Gives the graph's body, and its nodes that still round to float32."""
    library = {function.signature.name: function for function in graph.library.function}
    coarse_functions = {name for name, function in library.items() if _widen_function(function)}

    def is_coarse(node: Node) -> bool:
        return any(each.signature.name in coarse_functions for each in called([node], library))

    callers = [node.name for node in graph.node if coarse_functions and is_coarse(node)]
    body = Body(graph.node, is_function=False)
    return body, _widen_nodes(graph.node, body) + callers


def _widen_function(function: Any) -> bool:
    """Rewrite a FunctionDef in place. Returns whether any of its nodes still rounds to float32."""
    for formal in (*function.signature.input_arg, *function.signature.output_arg):
        formal.type = _DOUBLE.get(formal.type, formal.type)
        formal.ClearField("experimental_full_type")
        for content in formal.handle_data:
            content.dtype = _DOUBLE.get(content.dtype, content.dtype)
    function.ClearField("arg_attr")
    function.ClearField("attr")
    body = Body(function.node_def, is_function=True)
    coarse = _widen_nodes(function.node_def, body)
    for result, tensor in list(function.ret.items()):
        function.ret[result] = body.find(tensor)
    return bool(coarse)


def _widen_nodes(nodes: Iterable[Node], body: Body) -> list[str]:
    coarse = [node.name for node in nodes if not _widen_node(node, body)]
    body.finish()
    return coarse


def _widen_node(node: Node, body: Body) -> bool:
    """Rewrite a node in place. Returns whether it now runs in full precision."""
    _strip(node)
    definition = compat.op_definition(node.op)
    if definition is None:  # a call of a function by its name
        return True
    for formal in definition.attr:
        if formal.name not in node.attr and formal.HasField("default_value"):
            node.attr[formal.name].CopyFrom(formal.default_value)
    if node.op == "Const":
        _widen_constant(node.attr["value"].tensor, node.name)
    formals = [*definition.input_arg, *definition.output_arg]
    wide_inputs = [_DOUBLE.get(dtype, dtype) for dtype in dtypes(node, definition.input_arg)]
    has_narrow = any(dtype in _DOUBLE for dtype in dtypes(node, formals))
    recipe = recipes.stand_in(node)
    is_bound = node.op in _BOUND_TO_DTYPES
    is_fixed = any(formal.type in _DOUBLE for formal in formals)
    if has_narrow and not recipe and (is_bound or is_fixed or not _has_wide_kernel(node)):
        is_array = node.op.startswith("TensorArray")  # only its flow, a mere token, is float32
        if is_array:
            _retype(node, _DOUBLE)
        elif not is_bound:
            _retype(node, _SINGLE)
        narrow_inputs = dtypes(node, definition.input_arg)
        body.replace(node, wide_inputs, recipes.between_casts(node, narrow_inputs, _DOUBLE))
        return is_array
    _retype(node, _DOUBLE)
    if recipe:
        body.replace(node, wide_inputs, recipe)
    return True


def _strip(node: Node) -> None:
    """Drop what ties it to a device, a compiler, its old dtypes or the world outside."""
    for name in ("device", "experimental_type", "experimental_debug_info"):
        node.ClearField(name)
    for name in [name for name in node.attr if name.startswith("_") or name == "config_proto"]:
        del node.attr[name]
    if _SIDE_EFFECTS.fullmatch(node.op):
        node.op = "NoOp"
        node.ClearField("attr")
        node.input[:] = [each for each in node.input if each.startswith("^")]


def _retype(node: Node, table: dict[int, int]) -> None:
    for value in node.attr.values():
        if value.type in table:
            value.type = table[value.type]
        elif value.list.type:
            value.list.type[:] = [table.get(dtype, dtype) for dtype in value.list.type]


def _widen_constant(tensor: Any, name: str) -> None:
    if tensor.dtype in (tf.variant.as_datatype_enum, tf.resource.as_datatype_enum):
        raise GradsightError(f"the constant {name!r} is opaque, and cannot be had in float64")
    if tensor.dtype in _DOUBLE:
        wide = tf.as_dtype(_DOUBLE[tensor.dtype]).as_numpy_dtype
        tensor.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(tensor).astype(wide)))


def _has_wide_kernel(node: Node) -> bool:
    wide = {name: _DOUBLE[v.type] for name, v in node.attr.items() if v.type in _DOUBLE}
    return _has_kernel(node.op, tuple(sorted(wide.items())))


@cache
def _has_kernel(op_type: str, types: tuple[tuple[str, int], ...]) -> bool:
    def allows(limits: Iterable[Any]) -> bool:
        allowed = {limit.name: limit.allowed_values.list.type for limit in limits}
        return all(dtype in (allowed.get(name) or [dtype]) for name, dtype in types)

    kernels = compat.registered_kernels(op_type).kernel
    usable = [k for k in kernels if k.device_type in ("CPU", "DEFAULT") and not k.label]
    return allows(compat.op_definition(op_type).attr) and (
        not usable or any(allows(kernel.constraint) for kernel in usable)
    )
