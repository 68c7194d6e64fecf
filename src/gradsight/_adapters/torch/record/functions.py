"""Sees attention and routing, which are functions inside a module's `forward`.

A torch function mode is on in that method alone, and only in modules that have shown either. It
hands each call on as it came, so training keeps its kernels.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gradsight._core.guard import Guard
from gradsight._core.identity import IdentityMap
from gradsight._core.measures import Measures
from .. import compat
from ..tensors import attention
from ..tensors.values import copy_of
from .autograd_graph import kind_of
from .running import ModuleCall, this_thread

_TRIES = 2  # calls of a module, after which it is taken to have neither
# The nodes that may lie between the product of queries and keys, and the softmax.
_BETWEEN = ("Add", "Mul", "Div", "MaskedFill", "Where", "View", "UnsafeView", "ToCopy", "Tanh")


class Functions:
    """The torch function mode, and which modules are worth turning it on for."""

    def __init__(self, guard: Callable[[str], Guard]) -> None:
        self._guard, self._mode = guard, compat.OnEachFunction(self._handle)
        self._idle: IdentityMap[float] = IdentityMap()  # each module's calls that showed nothing

    def is_of_interest(self, module: Any) -> bool:
        if type(module).__module__.startswith("torch."):
            # In inference mode a torch function mode would close its fast path.
            is_attention = isinstance(module, nn.MultiheadAttention) and module.training
            return is_attention or isinstance(module, nn.Softmax)
        return self._idle.get(module, 0) < _TRIES

    def enter(self) -> None:
        compat.enter_function_mode(self._mode)

    def leave(self) -> bool:
        return compat.leave_function_mode(self._mode)

    def end(self, call: ModuleCall) -> None:
        self._idle[call.module] = -math.inf if call.measures else self._idle.get(call.module, 0) + 1

    def _handle(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        measure = _MEASURERS.get(getattr(function, "__name__", ""))
        if measure and _has_plain_input(args) and this_thread.calls and torch.is_grad_enabled():
            with self._guard("measuring attention or routing"):
                if not compat.is_in_transform():
                    with compat.without_modes(), torch.no_grad(), compat.without_autocast():
                        measure(result, *args, **kwargs)
        return result


def _has_plain_input(args: Any) -> bool:
    """Whether the first argument is an ordinary tensor that is not empty."""
    if not args or type(args[0]) is not torch.Tensor or args[0].is_nested:
        return False
    return args[0].numel() > 0


def _fused(_: Any, *args: Any, **kwargs: Any) -> None:
    _note(attention.of_fused(*args, **kwargs))


def _multi_head(_: Any, *args: Any, **kwargs: Any) -> None:
    _note(attention.of_multi_head(*args, **kwargs))


def _softmax(_: Any, scores: Any, dim: Any = None, *args: Any, **kwargs: Any) -> None:
    """Measure a softmax as attention, if its scores are a product of two activations."""
    node = scores.grad_fn
    if dim not in (-1, scores.ndim - 1) or scores.ndim < 3 or (node is None and scores.ndim != 4):
        return
    while node is not None and kind_of(node) in _BETWEEN:
        node = next((source for source, _ in node.next_functions if source), None)
    if node is None or node.name().startswith(("Bmm", "Baddbmm")):
        _note(attention.of_scores(scores))


def _note(read: Callable[[], Measures] | None) -> None:
    *outer, call = this_thread.calls
    if outer and isinstance(call.module, nn.Softmax):
        call = outer[-1]  # the attention module that called it
    if read:
        call.measures.append(read)


def _choice(result: Any, scores: Any, *_: Any, **__: Any) -> None:
    """Measure a `topk` or a maximum as routing, if it picks among a nearby module's experts."""
    chosen, experts = result[1] if isinstance(result, tuple) else result, scores.shape[-1:]
    if scores.ndim < 2 or chosen.dtype is not torch.int64 or not scores.is_floating_point():
        return
    is_of_last_axis = chosen.shape[: scores.ndim - 1] == scores.shape[:-1]
    owners = [call for call in this_thread.calls[-2:] if _awaits_experts(call, experts[0])]
    if is_of_last_axis and chosen.numel() < scores.numel() and owners:
        flat = chosen.flatten()
        load = flat.new_zeros(experts).scatter_add_(0, flat % experts[0], torch.ones_like(flat))
        read = partial(_load, copy_of(load), scores.numel() // experts[0])
        this_thread.calls[-1].measures.append(read)


def _load(read: Callable[[], Any], tokens: int) -> Measures:
    return {"load": read(), "tokens": np.array([tokens])}


def _awaits_experts(call: ModuleCall, count: int) -> bool:
    """Whether the module holds `count` modules that have yet to run, or stacked matrices."""
    for holder in (call.module, *call.module.children()):
        if isinstance(holder, nn.ModuleList | nn.ModuleDict):
            experts = list(holder.children())
            if len(experts) == count and not any(id(each) in call.called for each in experts):
                return True
        own = () if isinstance(holder, nn.Conv1d) else holder.parameters(recurse=False)
        if id(holder) not in call.called and any(x.ndim == 3 and len(x) == count for x in own):
            return True
    return False


_MEASURERS: dict[str, Callable[..., None]] = {
    "scaled_dot_product_attention": _fused,
    "multi_head_attention_forward": _multi_head,
    "softmax": _softmax,
    "topk": _choice,
    "argmax": _choice,
    "max": _choice,
}
