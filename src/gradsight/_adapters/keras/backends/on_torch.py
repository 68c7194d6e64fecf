"""Takes a step on torch: Keras's own function, with hooks around it."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from gradsight._capture.patches import temporarily
from ..compat import built_on
from . import compat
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

    def step(batch: Any) -> Any:
        capture = _Capture(listeners, listeners.wants_step())
        capture.model = model
        if compiled:
            weights = model.trainable_weights
            unseen = [None] * len(weights)
            logs = capture.update(lambda: original([batch]), model.optimizer, unseen, weights)
        else:
            with capture.hooked(with_layers=capture.recording):
                logs = original([batch])
        listeners.receive(capture.updates, logs)
        return logs

    def steps(batches: Any) -> Any:
        logs = {}
        for batch in batches:
            logs = step(batch)
        return logs

    return steps


class _Capture(Capture):
    model: Any
    _in_backward = False

    def hook_backend(self) -> None:
        self.hook(torch.Tensor, "backward", self._backward)
        for method in compat.optimizer_methods("apply"):
            self.hook(*method, self._apply)

    def kept(self, tensor: Any) -> Any:
        tensor = keras.ops.convert_to_tensor(tensor).detach()
        return tensor.to_dense() if tensor.is_sparse else tensor.clone()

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
