"""Puts a dispatcher in the `train_function` of each watched model, and takes it out again."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from gradsight._capture.hook_set import HookSet
from gradsight._capture.patches import Original, Patches
from gradsight._core.adapter import Attachment
from gradsight._core.identity import IdentityMap
from . import compat
from .listener import FitListener, ModelListeners
from .refusals import refusal

_HOOKS: HookSet[FitListener] = HookSet()
_models: IdentityMap[None] = IdentityMap()  # those that were given a dispatcher


def attach(listener: FitListener, targets: Sequence[Any]) -> Attachment:
    attachment = _HOOKS.attach(listener, _install)
    for model in [*_models, *targets]:  # a fit may be under way
        _dispatch(model)

    def close() -> None:
        attachment.close()
        for model in _models:
            _dispatch(model)

    return Attachment(close)


def _install(patches: Patches) -> None:
    patches.wrap(compat.keras().Model, "make_train_function", _make_train_function)
    patches.wrap(compat.keras().callbacks.CallbackList, "on_epoch_end", _epoch_end)


class _Dispatcher:
    def __init__(
        self, original: Any, function: Callable[..., Any], listeners: ModelListeners
    ) -> None:
        self.original, self.listeners, self._function = original, listeners, function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def _make_train_function(original: Original, model: Any, force: bool = False) -> Any:
    result = original(model, force)
    if not isinstance(model.train_function, _Dispatcher):
        _dispatch(model)
    return result


def _dispatch(model: Any) -> None:
    """Give the model the `train_function` that its listeners need: with none, its own."""
    original = getattr(model, "train_function", None)
    if isinstance(original, _Dispatcher):
        original = model.train_function = original.original
    if original is None:
        return
    _models[model] = None
    concerned = []
    for listener in _HOOKS.listeners:
        with listener.observer.guard("naming a model's layers"):
            listener.names.discover([model], is_fit=True)
            if not listener.names.concern(model.weights):
                continue
            if listener.observer.wants_ops():
                raise refusal("check or debug")
            concerned.append(listener)
    if concerned:
        listeners = ModelListeners(concerned)
        with listeners.guard("preparing Keras's training step"):
            backend = import_module(f"{__package__}.on_{compat.backend()}")
            function = backend.train_function(model, original, listeners)
            model.train_function = _Dispatcher(original, function, listeners)


def _epoch_end(original: Original, callbacks: Any, epoch: int, logs: Any = None) -> Any:
    if isinstance(dispatcher := getattr(callbacks.model, "train_function", None), _Dispatcher):
        for listener in dispatcher.listeners.listeners:
            listener.log_metrics(logs)
    return original(callbacks, epoch, logs)
