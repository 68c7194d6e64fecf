"""Notes the first step's forward ops without their values, in case no weight gets a gradient.

An eager tape keeps no graph that could be read after TensorFlow has refused the step.
"""

from typing import Any

from gradsight._capture.op_log import Value
from gradsight._capture.patches import Original
from gradsight._core.ops import Spec
from ...shapes import full_shape
from ...tape import compat
from ...tape.hook_set import HOOKS
from .op_log import OpLog

# Past either, the step is taken to have gradients, and its ops run at full speed again.
_MOST_OPS, _MOST_PASSES = 20_000, 2


class OutlineLog(OpLog):
    keeps_values = False

    def value(self, tensor: Any) -> Value:
        if tensor not in self._values:
            spec = Spec(full_shape(tensor), tensor.dtype.name)
            self._values[tensor] = Value(spec, None, origin=compat.tensor_id(tensor))
        return self._values[tensor]

    def _execute(self, original: Original, op: compat.EagerOp) -> Any:
        if len(self.nodes) > _MOST_OPS or len(self.passes) > _MOST_PASSES:
            HOOKS.sync_op_recording()
        return original(op) if self._pass else super()._execute(original, op)

    def _run_function(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(function, *args, **kwargs)
