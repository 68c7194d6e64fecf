"""Takes a step on JAX, where whatever we want to see must be a result of the traced function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import keras
from jax.extend.core import get_opaque_trace_state
from jax.numpy import inexact

from gradsight._capture.patches import temporarily
from gradsight._core.errors import GradsightError, GradsightWarning
from ..compat import built_on
from . import compat, examining
from .capture import Capture
from .listener import Box, ModelListeners


def train_function(model: Any, original: Any, listeners: ModelListeners) -> Callable[..., Any]:
    """A `train_function` for every step, since Keras's own tells only the loss's running mean."""
    if keras.config.is_nnx_enabled() or keras.distribution.distribution() is not None:
        raise GradsightError(
            f"{model.name!r} is not recorded, because it trains with NNX or keras.distribution. "
            "Train it without them to record it."
        )
    if not original.__module__.startswith("keras."):
        raise GradsightError(
            f"{model.name!r} is not recorded, because it has a train_function of its own. "
            "Override train_step instead."
        )
    return compat.step_by_step(_Step(model, listeners), model)


@jax.tree_util.register_static
@dataclass(eq=False)
class _Traced:
    """Passes through `jit`, which so tells us which of its traces has run."""

    capture: Capture


class _Step:
    def __init__(self, model: Any, listeners: ModelListeners) -> None:
        self._model, self._listeners = model, listeners
        self._follows_layers = True
        self._rest_of_state: Any = ()  # the latest, since each call donates the one before
        self._keeps_state = listeners.wants_incidents and examining.fits(model)
        self._run: Callable[..., Any] = self._noted
        if model.jit_compile and not model.run_eagerly:
            self._run = jax.jit(self._noted, donate_argnums=0, static_argnums=(2, 3, 4))

    def __call__(self, state: Any, batch: Any) -> Any:
        recording = self._listeners.wants_step()
        try:
            with_layers = recording and self._follows_layers
            result = self._run(state, batch, recording, with_layers, self._keeps_state)
        except GradsightWarning:
            raise
        except Exception as error:
            if not (recording and self._follows_layers):
                raise
            # The step is pure, so it can be taken again. An error of the user's comes again too.
            result = self._run(state, batch, recording, False, self._keeps_state)
            self._follows_layers = False
            self._listeners.warn(
                "layers",
                f"the activations of {self._model.name!r} are not recorded, because JAX cannot "
                f"differentiate up to every layer ({error}). Leave the layers that come before "
                "that operation out with exclude=.",
            )
        logs, state, traced, tensors, before = result
        again: Any = "its weights are too large to be kept at each step"
        if before is not None:
            self._rest_of_state = state[2:]
            again = partial(self._take_again, before, batch)
        _fill(traced.capture.boxes, tensors)
        to_replay = partial(examining.micro_batch, data=batch, again=again)
        self._listeners.receive(traced.capture.updates, logs, to_replay)
        _empty(traced.capture.boxes)
        return logs, state

    def _noted(
        self, state: Any, batch: Any, recording: bool, with_layers: bool, keeps: bool
    ) -> Any:
        capture, before = _Capture(self._listeners, recording), state[:2] if keeps else None
        with capture.hooked(with_layers):
            logs, state = self._model.train_step(state, batch)
        return logs, state, _Traced(capture), _empty(capture.boxes), before

    def _take_again(self, weights: Any, batch: Any, listeners: ModelListeners) -> None:
        """Replay a step from its weights. Only its update would need the optimizer's old state."""
        capture = _Capture(listeners, True)
        with capture.hooked(self._follows_layers):
            self._model.train_step((*weights, *self._rest_of_state), batch)
        listeners.receive(capture.updates, {})


class _Capture(Capture):
    _step: Any  # the trace of `train_step`
    _inside: Any = None  # the trace of the function that is being differentiated
    _anchor: Any = None  # an argument of that function, on which all that we follow depends

    def hook_backend(self) -> None:
        self._step = get_opaque_trace_state()
        self.hook(jax, "value_and_grad", self._differentiate)
        self.hook(jax, "grad", self._grad)
        for method in compat.optimizer_methods("stateless_apply"):
            self.hook(*method, self._apply)

    def kept(self, tensor: Any) -> Any:
        return keras.ops.convert_to_tensor(tensor, sparse=False)

    def is_differentiating(self) -> bool:
        # Nothing may leave a scan, cond, remat or inner jit, each of which has a trace of its own.
        return self._inside is not None and bool(self._inside == get_opaque_trace_state())

    def follow(self, tensor: Any, gradient: Box) -> Any:
        if not isinstance(tensor, jax.Array) or not jax.dtypes.issubdtype(tensor.dtype, inexact):
            return tensor
        onward = _identity(gradient, tensor, self._anchor)
        compat.copy_mask(tensor, onward)
        return onward

    def _grad(self, _: Any, fun: Any, argnums: Any = 0, has_aux: bool = False, **kw: Any) -> Any:
        both = jax.value_and_grad(fun, argnums, has_aux, **kw)

        def gradient(*args: Any, **kwargs: Any) -> Any:
            value, gradients = both(*args, **kwargs)
            return (gradients, value[1]) if has_aux else gradients

        return gradient

    def _differentiate(
        self, original: Any, fun: Any, argnums: Any = 0, has_aux: bool = False, **options: Any
    ) -> Any:
        def value_and_grad(*args: Any, **kwargs: Any) -> Any:
            if self._step != get_opaque_trace_state():
                return original(fun, argnums, has_aux, **options)(*args, **kwargs)
            first = len(self.boxes)
            places = [n % len(args) for n in jax.tree.leaves(argnums)]

            def anchored(anchor: Any, *args: Any) -> Any:
                with temporarily(self, _anchor=anchor, _inside=get_opaque_trace_state()):
                    result = fun(*args, **kwargs)
                loss, aux = result if has_aux else (result, None)
                return loss, (aux, _empty(self.boxes[first:]))

            shifted = (0, *(place + 1 for place in places))
            both = original(anchored, shifted, True, **options)
            (loss, (aux, values)), (_, *gradients) = both(0.0, *args)
            with self.listeners.guard("noting a backward pass"):
                _fill(self.boxes[first:], values)
                sources = jax.tree.leaves([args[place] for place in places])
                pairs = zip(map(id, sources), jax.tree.leaves(gradients), strict=True)
                self.note_pass(loss, dict(pairs))
            value = (loss, aux) if has_aux else loss
            return value, gradients[0] if isinstance(argnums, int) else tuple(gradients)

        return value_and_grad

    def _apply(
        self,
        original: Any,
        optimizer: Any,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        def holding(values: Any) -> Any:
            return keras.StatelessScope(list(zip(optimizer.variables, values, strict=True)))

        with self.aside():
            result = original(optimizer, optimizer_variables, grads, trainable_variables)
            if self._step == get_opaque_trace_state():
                with self.listeners.guard("noting an update"):
                    variables = built_on(optimizer)
                    with holding(optimizer_variables):
                        update = self.begin_update(optimizer, variables, trainable_variables, grads)
                    with holding(result[1]):
                        self.end_update(update, result[0])
        return result


def _leave_gradient(box: Box, _: None, gradient: Any) -> tuple[Any, None]:
    box.tensor = gradient
    return gradient, None


# The anchor gives a gradient also to a layer that has nothing trainable before it.
_identity = jax.custom_vjp(lambda box, x, anchor: x, nondiff_argnums=(0,))
_identity.defvjp(lambda box, x, anchor: (x, None), _leave_gradient)


def _empty(boxes: list[Box]) -> list[Any]:
    tensors = [box.tensor for box in boxes]
    for box in boxes:
        box.tensor = None
    return tensors


def _fill(boxes: list[Box], tensors: list[Any]) -> None:
    for box, tensor in zip(boxes, tensors, strict=True):
        if tensor is not None:
            box.tensor = tensor
