"""Says why a layer or a whole step was out of sight."""

import inspect
import sys
from collections.abc import Set
from functools import cached_property
from typing import Any

import torch

from gradsight._core.tensors import OUTPUT
from .. import compat
from ..framework import TORCH
from .forward_log import ForwardLog
from .names import Names, living

TRANSFORM = (
    "The program uses torch.func, inside whose transforms nothing can be read. Take gradients with "
    "backward or autograd.grad, and call modules outside vmap."
)
CAPTURE = (
    "an optimizer's step is being captured in a CUDA graph, whose replays run no Python and are "
    "not recorded. Take the steps that you want to see without the graph."
)
DEEPSPEED = (
    "nothing is recorded under DeepSpeed's ZeRO, fp16 or bf16 optimizer, which steps flat copies "
    "of the weights and keeps the gradients to itself. Use fully_shard or "
    "DistributedDataParallel."
)
KERAS = (
    "a Keras model that a torch optimizer trains has only its loss recorded. Train it by fit, with "
    "a train_step of your own if need be."
)
_SCRIPT = "They run in TorchScript, which calls no hook. Leave it unscripted to see inside it."
_FORWARD = "Their forward method is called directly. Call the module itself."


def uses_deepspeed() -> bool:
    base = sys.modules.get("deepspeed.runtime.base_optimizer")
    return base is not None and bool(living(base.DeepSpeedOptimizer))


class Causes:
    def __init__(self, names: Names, log: ForwardLog) -> None:
        self._names, self._log = names, log
        self.compiled: set[str] = set()  # modules that were called through the compiler
        self.has_compiled_nodes = False  # in an autograd graph
        self.has_transforms = False

    def why_unseen(self, layer: str, called: Set[str]) -> str | None:
        """None for a module whose weights are used directly, so that it has no output."""
        path = layer.split(".")
        above = [".".join(path[:depth]) for depth in reversed(range(len(path)))]
        caller = next((name for name in above if name in called or name + OUTPUT in called), None)
        is_script = isinstance(self._names.module(layer), torch.jit.ScriptModule)
        if is_script or (caller is None and self._has_scripted_copy):
            return _SCRIPT
        if self.has_transforms:
            return TRANSFORM
        has_compiled = self._log.has_run_compiled is not False and compat.has_compiled()
        may_be_compiled = caller in self.compiled or (caller is None and has_compiled)
        if may_be_compiled or self.has_compiled_nodes:
            return TORCH.wording.hidden_layers
        is_bypassed = caller is not None and _calls_forward(self._names.module(caller))
        return _FORWARD if is_bypassed else None

    @cached_property
    def _has_scripted_copy(self) -> bool:
        scripts = living(torch.jit.ScriptModule)
        return any(each in self._names.weights for x in scripts for each in x.parameters())


def _calls_forward(module: Any) -> bool:
    code = getattr(inspect.unwrap(getattr(module, "forward", id)), "__code__", None)
    return code is not None and "forward" in code.co_names and "super" not in code.co_names
