"""Remembers what a step is about to change, and puts it back."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from gradsight._capture.patches import Original, Patches
from ...tape import compat, functions, hook_set, updates
from ...tape.hook_set import HOOKS

_READERS = (b"ReadVariableOp", b"ResourceGather", b"VarIsInitializedOp", b"DestroyResourceOp")
_spare_seeds = count(2**40)  # TensorFlow's own lie below 2**31


class Undo(ExitStack):
    """Sees the changes that are made while its hooks are in place, and undoes them on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}
        if seeds := compat.seed_source():
            self.callback(seeds.setstate, seeds.getstate())

    def install(self, patches: Patches) -> None:
        compat.hook_ops(patches, self._execute)
        # A trace would outlive us, and hold on to the optimizer's state that we take away again.
        hook_set.hook(patches, compat.Function, "__call__", functions.run_as_python)
        hook_set.hook(patches, compat.ConcreteFunction, compat.CALL, self._call)
        for owner, method in (*updates.update_methods(), *keras_compat.counting_seeds()):
            hook_set.hook(patches, owner, method, self._keeping_attributes)

    def _execute(self, original: Original, op: compat.EagerOp) -> Any:
        if op.op_name not in _READERS:
            self._keep_variables(op.inputs)
        attrs = op.attrs
        if attrs and "seed2" in attrs[::2] and attrs[place := 2 * attrs[::2].index("seed2") + 1]:
            # Each pair of seeds has a kernel that counts its draws. The user's must not move on.
            attrs = (*attrs[:place], next(_spare_seeds), *attrs[place + 1 :])
        return original(op._replace(attrs=attrs))

    def _call(
        self, original: Original, concrete: Any, tensor_inputs: Any, captured_inputs: Any
    ) -> Any:
        if tf.executing_eagerly():
            self._keep_variables([*tensor_inputs, *captured_inputs])
        return original(concrete, tensor_inputs, captured_inputs)

    def _keep_variables(self, tensors: Any) -> None:
        for handle in tensors:
            if id(handle) in self._seen or (dtype := compat.variable_dtype(handle)) is None:
                continue
            with HOOKS.guard("saving a variable"), compat.stop_recording():
                # A new variable is kept at its next change, so it goes back to its first value.
                if handle.dtype == tf.resource and tf.raw_ops.VarIsInitializedOp(resource=handle):
                    self._seen[id(handle)] = handle
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                    self.callback(tf.raw_ops.AssignVariableOp, resource=handle, value=value)

    def _keeping_attributes(
        self, original: Original, thing: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._keep_contents(thing)
        return original(thing, *args, **kwargs)

    def _keep_contents(self, thing: Any) -> None:
        """Restore its attributes on exit, so an optimizer that the step built is unbuilt again."""
        thing = getattr(thing, "__wrapped__", thing) if isinstance(thing, dict) else thing
        if id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        parts: list[Any] = [vars(thing)] if hasattr(thing, "__dict__") else []
        if isinstance(thing, dict):
            self.callback(_refill, dict, dict.update, thing, dict.copy(thing))
            parts += dict.values(thing)
        elif isinstance(thing, list):
            self.callback(_refill, list, list.extend, thing, list.copy(thing))
        elif isinstance(thing, set):
            self.callback(_refill, set, set.update, thing, set.copy(thing))
        for part in parts:
            if isinstance(part, dict | list | set) or keras_compat.is_part_of_optimizer(part):
                self._keep_contents(part)


def _refill(base: Any, fill: Callable[[Any, Any], None], container: Any, contents: Any) -> None:
    """Through the base class, since the frameworks' own containers track or forbid changes."""
    base.clear(container)
    fill(container, contents)
