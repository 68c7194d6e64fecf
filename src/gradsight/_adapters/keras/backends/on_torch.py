"""Takes a step on torch: Keras's own function, with hooks around it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import torch

from gradsight._adapters.torch.record.call_state import CallState
from gradsight._capture.patches import temporarily
from ..compat import built_on
from . import compat, examining
from .capture import Capture
from .listener import Box, ModelListeners


def train_function(model: Any, original: Any, listeners: ModelListeners) -> Callable[..., Any]:
    compiled = model.jit_compile and not model.run_eagerly
    if compiled:
        listeners.warn(
            "pass",
            f"only the weights and updates of {model.name!r} are recorded, because hooks would "
            "change what torch.compile computes. Compile it with jit_compile=False to record its "
            "loss, gradients and activations.",
        )

    can_be_kept = examining.fits(model)

    def step(batch: Any) -> Any:
        capture = _Capture(model, listeners, listeners.wants_step())
        again: Any = "it runs in torch.compile, or its weights are too large to be kept"
        if listeners.wants_incidents and can_be_kept and not compiled:
            again = partial(_take_again, model, original, batch, _state_of(model.variables))
        if compiled:
            weights = model.trainable_weights
            unseen = [None] * len(weights)
            logs = capture.update(lambda: original([batch]), model.optimizer, unseen, weights)
        else:
            with capture.hooked(with_layers=capture.recording):
                logs = original([batch])
        to_replay = partial(examining.micro_batch, data=batch, again=again)
        listeners.receive(capture.updates, logs, to_replay)
        return logs

    def steps(batches: Any) -> Any:
        logs = {}
        for batch in batches:
            logs = step(batch)
        return logs

    return steps


def _state_of(variables: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Each variable's tensor with a copy of it, and the state of each device's generator."""
    copies = [(each.value, each.value.detach().clone()) for each in variables]
    return copies, CallState.now(is_random=True)


def _load(state: Any) -> None:
    copies, random_state = state
    for tensor, values in copies:
        tensor.data.copy_(values)
    random_state.set_generators()


def _take_again(model: Any, original: Any, batch: Any, state: Any, listeners: Any) -> None:
    everything = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    now, capture = _state_of(everything), _Capture(model, listeners, True)
    gradients = [(each.value, each.value.grad) for each in model.trainable_weights]
    try:
        _load(state)
        for weight, _ in gradients:
            weight.grad = None
        with capture.hooked(with_layers=True):
            original([batch])
    finally:
        _load(now)
        for weight, gradient in gradients:
            weight.grad = gradient
    listeners.receive(capture.updates, {})


class _Capture(Capture):
    def __init__(self, model: Any, listeners: ModelListeners, recording: bool) -> None:
        super().__init__(listeners, recording)
        self.model = model
        self._in_backward = False

    def hook_backend(self) -> None:
        self.hook(torch.Tensor, "backward", self._backward)
        for method in compat.optimizer_methods("apply"):
            self.hook(*method, self._apply)

    def kept(self, tensor: Any) -> Any:
        tensor = keras.ops.convert_to_tensor(tensor).detach()
        return tensor.to_dense() if tensor.is_sparse else tensor.clone()

    def unchanging(self, gradient: Any) -> Any:
        is_keras_own = type(self.model).train_step.__module__.startswith("keras.")
        return gradient if is_keras_own else self.kept(gradient)

    def is_differentiating(self) -> bool:
        return bool(torch.is_grad_enabled())

    def follow(self, tensor: Any, gradient: Box) -> Any:
        def leave(arrived: Any) -> None:
            if self._in_backward and arrived is not None:  # and not in a gradient penalty's pass
                gradient.tensor = self.kept(arrived)

        # A hook on a weight that a layer returns as it is would outlive the step.
        if getattr(tensor, "grad_fn", None) is not None:
            tensor.register_hook(leave)
        return tensor

    def update(self, run: Callable[[], Any], optimizer: Any, grads: Any, variables: Any) -> Any:
        update = None
        with self.aside():
            with self.listeners.guard("noting an update"):
                variables = list(built_on(optimizer) if variables is None else variables)
                update = self.begin_update(optimizer, variables, _tensors(variables), grads)
            result = run()
            if update:
                with self.listeners.guard("noting an update"):
                    self.end_update(update, _tensors(variables))
        return result

    def _apply(
        self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        return self.update(
            lambda: original(optimizer, grads, variables), optimizer, grads, variables
        )

    def _backward(self, original: Any, loss: Any, /, *args: Any, **kwargs: Any) -> None:
        with temporarily(self, _in_backward=True), self.aside():  # checkpoints call layers again
            original(loss, *args, **kwargs)
        with self.listeners.guard("noting a backward pass"):
            weights = _tensors(self.model.trainable_weights)
            self.note_pass(loss, {id(w): w.grad for w in weights if w.grad is not None})


def _tensors(variables: Any) -> list[Any]:
    return [variable.value for variable in variables]
