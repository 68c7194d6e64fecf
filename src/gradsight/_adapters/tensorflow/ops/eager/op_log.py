"""Notes every op that runs, while an observer wants a step op by op.

A `tf.function` hides its ops, so for that long it is run as the Python function that it wraps.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras.compat import backend_variable
from gradsight._capture.op_log import Node, Value
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.errors import GradsightError
from gradsight._core.guard import is_own_code
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import StepCall
from gradsight._core.ops import Spec
from gradsight._core.roles import Role
from gradsight._core.tensors import Array
from ...shapes import full_shape
from ...tape import backward, compat, forward, forward_log, functions, hook_set
from ...tape.hook_set import HOOKS
from ...tape.step_outputs import BackwardNote
from ..roles import role_of
from . import step_calls

CUSTOM, CALL = "CustomGradient", "Call"


Gradient = tuple[Value, Value | None]  # its values, and their rows if it is sparse


@dataclass(eq=False)
class TapePass:
    losses: list[Value]
    sources: list[Any]
    scale: Any
    gradients: dict[Value, Gradient] = field(default_factory=dict)
    note: BackwardNote | None = None  # by which the listeners know it


def came_from_numpy(value: Value, first_id: int) -> bool:
    """Whether the value is a constant made since `first_id`, as what NumPy hands back is."""
    while value.node and value.node.type in ("Identity", "Cast"):
        value = value.node.inputs[0]
    return value.node is None and value.origin > first_id


def on_arrays(f: Any, args: Any, kwargs: Any) -> Callable[..., list[Array]]:
    """The forward half of a custom gradient's function, from arrays to arrays."""

    def run(*arrays: Array) -> list[Array]:
        pairs = zip(tf.nest.flatten(args), arrays, strict=False)
        flat = [tf.constant(new, old.dtype) if tf.is_tensor(old) else old for old, new in pairs]
        result, _ = f(*tf.nest.pack_sequence_as(args, flat), **kwargs)
        return [np.asarray(each) for each in tf.nest.flatten(result)]

    return run


_SEEDS = ("seed", "seed2")
_OWN_ROLES: dict[str, Role] = {CUSTOM: "custom", CALL: "call"}


class OpLog:
    keeps_values = True

    def __init__(self, is_dry_run: bool = False) -> None:
        self.nodes: list[Node] = []  # from a step's first tape to its end
        self.passes: list[TapePass] = []
        self.updates: dict[int, list[tuple[Gradient | None, Any]]] = {}  # by the optimizer's id
        self.variables: dict[Value, Any] = {}  # by their handles
        self.restricted: set[Value] = set()
        self.is_dry_run = is_dry_run
        self.arguments: dict[str, Any] = {}
        self.first_tensor_id = 0  # tensors made earlier came from outside the step
        self._values: IdentityMap[Value] = IdentityMap()
        self._by_attributes: dict[int, tuple[Node, Any]] = {}  # by their id, which they keep
        self._in_step = False
        self._finished = 0  # how many of the nodes belong to steps that have ended
        self._pass: TapePass | None = None
        self._differentiating: Node | None = None
        self._custom: tuple[Any, ...] = ()  # the call of a custom gradient's function under way
        self._functions: list[Any] = []  # the tf.functions that are running as Python
        self._escapes = 0  # how often a float tensor has gone to NumPy
        self._thread = threading.get_ident()

    def install(self, patches: Patches) -> None:
        compat.hook_ops(patches, self._if_ours(self._execute))
        compat.hook_backward_steps(patches, self._if_ours(self._differentiate))
        compat.hook_variable_reads(patches, self._if_ours(self._read))
        compat.hook_numpy_functions(patches, self._if_ours(self._call_numpy))
        compat.hook_custom_gradients(
            patches, self._if_ours(self._call_custom), self._if_ours(self._record_custom)
        )
        methods: list[tuple[type, str, Callable[..., Any]]] = [
            (tf.GradientTape, compat.TAPE_ON, self._tape_on),
            (tf.GradientTape, "gradient", self._gradient),
            (compat.Function, "__call__", self._run_function),
            (compat.ConcreteFunction, compat.CALL, self._call),
            *((compat.EagerTensorBase, m, self._escape) for m in ("numpy", "__array__")),
        ]
        for owner, method, around in methods:
            hook_set.hook(patches, owner, method, self._if_ours(around))

    def value(self, tensor: Any) -> Value:
        if tensor not in self._values:
            spec, origin = Spec(full_shape(tensor), tensor.dtype.name), compat.tensor_id(tensor)
            if tensor.dtype in (tf.resource, tf.variant):
                self._values[tensor] = Value(spec, None, origin=origin)
            else:
                array = np.asarray(compat.host_memory(tensor))
                self._values[tensor] = Value.offered(spec, array, HOOKS.offer, origin)
        return self._values[tensor]

    def handle(self, variable: Any) -> Value:
        inner = backend_variable(variable)
        self.variables[handle := self.value(inner.handle)] = inner
        return handle

    def begin_update(self, optimizer: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
        self._in_step = True
        given = [(self._as_gradient(gradient), variable) for gradient, variable in pairs]
        self.updates.setdefault(id(optimizer), []).extend(given)

    def end_step(self, optimizer: Any) -> None:
        self.updates.pop(id(optimizer), None)
        self._in_step, self._finished = False, len(self.nodes)

    def _if_ours(self, around: Callable[..., Any]) -> Callable[..., Any]:
        def filtered(original: Original, *args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == self._thread and not is_own_code()
            if ours and tf.executing_eagerly():
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        return filtered

    def _add(
        self, type: str, label: str, inputs: Sequence[Any], outputs: Sequence[Any], attributes: Any
    ) -> Node:
        reads = bool(inputs) and inputs[0].dtype == tf.resource and type != CALL
        role = _OWN_ROLES.get(type) or role_of(type)
        node = Node(type, role, list(map(self.value, inputs)), label=label)
        if attributes:  # names and values in turn
            node.attributes = dict(zip(attributes[::2], attributes[1::2], strict=True))
        is_taped = compat.on_a_tape(inputs[:1]) if reads else compat.tapes_are_recording()
        node.is_taped = is_taped or role == "stop"  # TensorFlow stops the tape to run that one
        for tensor in outputs:
            self._values.pop(tensor, None)
            node.outputs.append(self.value(tensor))
        layers = (call.subject for call in forward.this_thread.calls)
        node.locate(layers, self._pass, self._differentiating)
        if self._in_step:
            self.nodes.append(node)
            self._by_attributes[id(attributes)] = node, attributes
        return node

    def _execute(self, original: Original, op: compat.EagerOp) -> Any:
        results = original(op)
        with HOOKS.guard("noting an op"):
            kind = tf.compat.as_str(op.op_name)
            label = (op.name or "").rstrip("/").rpartition("/")[2] or kind
            if role_of(kind) == "random" and not self.is_dry_run:
                self._report_other_draws(op.attrs)
            if kind != "VarHandleOp":  # a variable is a leaf, also if this step made it
                tensors = list(map(tf.convert_to_tensor, op.inputs))
                self._add(kind, label, tensors, results or (), op.attrs)
        return results

    def _run_function(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._functions or self.is_dry_run or forward.this_thread.tapes):
            with suppress(GradsightError):  # the call is about to raise its own
                self.arguments = StepCall(function, args, kwargs).arrays(step_calls.is_array)
        with temporarily(self, _functions=[*self._functions, function]):
            result = functions.run_as_python(original, function, *args, **kwargs)
        if not self._functions:
            hook_set.settle()
            if not self.is_dry_run:
                self.arguments = {}
        return result

    def _report_other_draws(self, attrs: Any) -> None:
        """Warn if a tf.function would have drawn other numbers, by its own kernels or by XLA."""
        is_seeded = any(value for key, value in pairwise(attrs or ()) if str(key) in _SEEDS)
        if self._functions and (is_seeded or any(map(compat.asks_for_xla, self._functions))):
            hook_set.warn(
                "draws",
                "a captured step runs its tf.function eagerly, where this one draws other random "
                "numbers than it would have. To keep the same, draw through Keras 3's seed "
                "generators or tf.random.Generator, without XLA.",
            )

    def _call(
        self, original: Original, concrete: Any, tensor_inputs: Any, captured_inputs: Any
    ) -> Any:
        result = original(concrete, tensor_inputs, captured_inputs)
        with HOOKS.guard("noting a function's call"):
            outputs = forward_log.tensors_in(result)
            self._add(CALL, concrete.graph.name, [*tensor_inputs, *captured_inputs], outputs, None)
        return result

    def _read(self, original: Callable[[Any], None], variable: Any) -> None:
        self.handle(variable)
        original(variable)

    def _escape(self, original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_escape(tensor)
        return original(tensor, *args, **kwargs)

    def _call_numpy(
        self, original: Original, function: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for given in inputs:
            self._note_escape(given)
        return original(function, inputs, *args, **kwargs)

    def _note_escape(self, tensor: Any) -> None:
        if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating:
            self._escapes += 1
            self.value(tensor).note_escape()

    def _tape_on(self, original: Callable[[Any], None], tape: Any) -> None:
        begins = compat.is_fresh(tape) and not forward.this_thread.tapes and self._pass is None
        original(tape)
        if begins:
            self.begin_step()
        self._in_step = True

    def begin_step(self) -> None:
        self.first_tensor_id, self._in_step = compat.next_tensor_id(), True
        self._forget_finished_steps()

    def _forget_finished_steps(self) -> None:
        if self._finished:
            for node in self.nodes[: self._finished]:
                for value in node.outputs:
                    value.node = None
            self.nodes, self._finished = self.nodes[self._finished :], 0
            self.passes, self._by_attributes = [], {}

    def _gradient(
        self,
        original: Original,
        tape: Any,
        target: Any,
        sources: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._pass is not None:  # recomputation takes gradients inside a backward pass
            return original(tape, target, sources, *args, **kwargs)
        losses = [self.value(x) for x in tf.nest.flatten(target) if isinstance(x, tf.Tensor)]
        if (args[0] if args else kwargs.get("output_gradients")) is not None:
            losses = []  # no tensors add up to what is differentiated
        scales = forward.logs[tape].scales if tape in forward.logs else []
        taken = TapePass(losses, tf.nest.flatten(sources), scales[-1].scale if scales else 1)
        self._in_step = True
        with temporarily(self, _pass=taken):
            result = original(tape, target, sources, *args, **kwargs)
        with HOOKS.guard("noting a backward pass"):
            for source, given in zip(taken.sources, tf.nest.flatten(result), strict=True):
                if gradient := self._as_gradient(given):
                    taken.note = backward.origin_of(given) or taken.note
                    is_tensor = isinstance(source, tf.Tensor)
                    value = self.value(source) if is_tensor else self.handle(source)
                    taken.gradients[value] = gradient
            self.passes.append(taken)
        return result

    def _as_gradient(self, given: Any) -> Gradient | None:
        if isinstance(given, tf.IndexedSlices):
            return self.value(given.values), self.value(given.indices)
        return (self.value(given), None) if isinstance(given, tf.Tensor) else None

    def _differentiate(self, function: Callable[..., Any], op: Any, *arriving: Any) -> Any:
        node, _ = self._by_attributes.get(id(op.attrs), (None, None))
        with self._backward_step(node, arriving):
            return function(op, *arriving)

    def _backward_step(self, node: Node | None, arriving: Any) -> AbstractContextManager[None]:
        if node and self._pass:
            for output, given in zip(node.outputs, arriving, strict=False):
                if output.spec.is_float and (gradient := self._as_gradient(given)):
                    self._pass.gradients[output] = gradient
        return temporarily(self, _differentiating=node or self._differentiating)

    def _call_custom(self, original: Original, f: Any, args: Any, kwargs: Any) -> Any:
        with temporarily(self, _custom=(f, args, kwargs, self._escapes, compat.next_tensor_id())):
            return original(f, args, kwargs)

    def _record_custom(
        self,
        original: Original,
        name: str,
        outputs: Any,
        inputs: Any,
        backward_function: Any,
        *rest: Any,
        **options: Any,
    ) -> None:
        if not self._custom or name != self._custom[0].__name__:
            return original(name, outputs, inputs, backward_function, *rest, **options)
        f, args, kwargs, escapes, first_id = self._custom
        attributes: dict[str, Any] = {"name": name}
        node = self._add(CUSTOM, name, [*outputs, *inputs], outputs, None)
        results = node.inputs[: len(outputs)]
        if escapes != self._escapes or any(came_from_numpy(x, first_id) for x in results):
            attributes["forward"] = on_arrays(f, args, kwargs)
        node.attributes, node.blocked = attributes, set(range(len(outputs)))

        def differentiate(*arriving: Any) -> Any:
            with self._backward_step(node, arriving):
                given = backward_function(*arriving)
            node.blocked |= {len(outputs) + i for i, g in enumerate(given) if g is None}
            return given

        return original(name, outputs, inputs, differentiate, *rest, **options)
