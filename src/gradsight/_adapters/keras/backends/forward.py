"""Notes what each layer, tap and loss gives on a recorded step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from gradsight._capture.names import parts_of
from gradsight._capture.patches import Original, temporarily
from gradsight._core.tensors import TARGET
from .. import layers
from ..calls import Call, Output, WiredCall, wire
from ..compat import MAKE_MASK
from ..measures import MASK
from . import compat
from .listener import Box, ModelListeners


class Backend(Protocol):
    """The part of a `Capture` that this needs."""

    listeners: ModelListeners

    def hook(self, owner: Any, name: str, around: Callable[..., Any]) -> None: ...
    def aside(self) -> AbstractContextManager[None]: ...
    def box(self, tensor: Any = None) -> Box: ...
    def is_differentiating(self) -> bool: ...
    def follow(self, tensor: Any, gradient: Box) -> Any: ...


class Forward:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._listeners = backend, backend.listeners
        self._open = [Call(None)]  # the calls under way, below one that gathers the outermost
        self._slots: dict[tuple[Call, bool, str], Output] = {}
        self._logits: dict[int, tuple[Any, Output]] = {}  # by the id of the result, which it holds
        backend.hook(*compat.layer_call(), self._call_layer)
        backend.hook(compat.keras().Loss, "__call__", self._call_loss)
        backend.hook(compat.keras().layers.MultiHeadAttention, MAKE_MASK, self._make_mask)
        for function in compat.squashing_functions():
            backend.hook(*function, self._squash)

    def take(self) -> list[WiredCall]:
        """The calls since the last time."""
        calls = [each for call in self._open[0].calls for each in call.with_inner_calls()]
        wired = [call for _, call in wire(calls, lambda *key: self._slots[key])]
        self._open[0].calls, self._slots, self._logits = [], {}, {}
        entropies = (x for x in wired if x.facts and "crossentropy" in (x.facts.loss or "").lower())
        probabilities = {feed for call in entropies for feed in call.fed_by}
        for output in (x for call in wired for x in call.outputs if x not in probabilities):
            output.logits = None
        return wired

    def tap(self, value: Any, name: str) -> Any:
        self._open[-1].calls.append(call := Call(name))
        call.end()
        return self._follow_outputs(call, value) if self._is_followed(name) else None

    def _is_followed(self, subject: Any) -> bool:
        return self._backend.is_differentiating() and self._listeners.wants(subject)

    def _call_layer(self, original: Original, layer: Any, /, *args: Any, **kw: Any) -> Any:
        if layers.is_opaque(self._open[-1].subject):
            with self._backend.aside():
                return original(layer, *args, **kw)
        self._open[-1].calls.append(call := Call(layer, arguments=(args, kw)))
        call.is_repeated = any(layers.repeats_over_time(each.subject) for each in self._open)
        with temporarily(self, _open=[*self._open, call]):
            result = original(layer, *args, **kw)
        with self._listeners.guard(f"capturing the output of {layer.name!r}"):
            call.end()
            if self._is_followed(layer):
                call.inputs = _parts(args[0] if args else next(iter(kw.values()), None))
                call.keeps_inputs = layers.is_model(layer)
                call.note_mode(self._open)
                if call.keeps_inputs:
                    self._keep(call, True, call.inputs)
                return self._follow_outputs(call, result)
        return result

    def _make_mask(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        mask = original(*args, **kwargs)
        with self._listeners.guard("capturing attention's mask"):
            if mask is not None and self._backend.is_differentiating():
                self._open[-1].calls.append(call := Call(MASK, _parts(mask)))
                call.end()
                self._keep(call, False, call.outputs)
        return mask

    def _squash(self, original: Original, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Logits are followed before it is known whether they are a head's."""
        layer, logits = self._open[-1].subject, None
        with self._listeners.guard("capturing logits"):
            is_activation = layers.facts(layer).activation and not layers.is_opaque(layer)
            if is_activation and self._is_followed(layer):
                x, logits = self._follow("", x)
        result = original(x, *args, **kwargs)
        if logits:
            self._logits[id(result)] = result, logits
        return result

    def _call_loss(self, original: Original, loss: Any, /, *args: Any, **kw: Any) -> Any:
        with self._listeners.guard("capturing the targets"):
            if len(self._open) == 1 and self._backend.is_differentiating():
                given = dict(zip(("y_true", "y_pred"), args, strict=False)) | kw
                call = Call(TARGET, _parts(given.get("y_true")), _parts(given.get("y_pred")))
                call.facts = layers.loss_facts(loss)
                call.end()
                self._keep(call, False, call.outputs)
                self._open[0].calls.append(call)
        return original(loss, *args, **kw)

    def _follow_outputs(self, call: Call, result: Any) -> Any:
        """Returns the result to go on with."""
        followed = {}
        for part, tensor in _parts(result).items():
            call.outputs[part], output = self._follow(part, tensor)
            _, output.logits = self._logits.pop(id(tensor), (None, None))
            self._slots[call, False, part] = output
            if call.outputs[part] is not tensor:
                followed[id(tensor)] = call.outputs[part]
                call.aliases[id(call.outputs[part])] = tensor
        if not followed:
            return result
        return compat.keras().tree.map_structure(lambda x: followed.get(id(x), x), result)

    def _follow(self, part: str, tensor: Any) -> tuple[Any, Output]:
        output = Output(part, self._backend.box(tensor), self._backend.box())
        return self._backend.follow(tensor, output.gradient), output

    def _keep(self, call: Call, is_input: bool, tensors: dict[str, Any]) -> None:
        for part, tensor in tensors.items():
            self._slots[call, is_input, part] = Output(part, self._backend.box(tensor))


def _parts(structure: Any) -> dict[str, Any]:
    return parts_of(structure, lambda x: x if compat.keras().ops.is_tensor(x) else None)
