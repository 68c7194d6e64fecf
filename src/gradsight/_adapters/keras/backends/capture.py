"""Takes notes of the backward passes and updates in one call of `train_step`."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gradsight._capture import provenance
from gradsight._capture.patches import Original, Patches, temporarily
from .. import compat as keras_compat
from .. import optimizers
from . import compat
from .forward import Forward
from .listener import Box, ModelListeners, PassNote, UpdateNote, WeightNote


class _Thread(threading.local):
    capture: "Capture | None" = None


_this_thread = _Thread()


def tap(value: object, name: str) -> Any:
    if (capture := _this_thread.capture) and capture.forward:
        with capture.listeners.guard(f"tapping {name!r}"):
            return capture.forward.tap(value, name)
    return None


class Capture(ABC):
    """One call of `train_step`. Hooks are in place only meanwhile, so evaluating meets none."""

    def __init__(self, listeners: ModelListeners, recording: bool) -> None:
        self.listeners, self.recording = listeners, recording
        self.boxes: list[Box] = []
        self.updates: list[UpdateNote] = []
        self.forward: Forward | None = None
        self._patches = Patches()
        self._passes: list[PassNote] = []
        self._given: dict[PassNote, dict[int, Any]] = {}  # each one's gradients themselves
        self._as_given: dict[PassNote, dict[int, Any]] = {}  # the same, safe from clipping in place
        self._spent = 0  # how many of the passes came before the latest update
        self._scaled = False

    @abstractmethod
    def hook_backend(self) -> None:
        """Hook the functions that differentiate and update."""

    @abstractmethod
    def kept(self, tensor: Any) -> Any:
        """The values as they are now."""

    @abstractmethod
    def is_differentiating(self) -> bool:
        """Whether a tensor that is made now can be followed."""

    @abstractmethod
    def follow(self, tensor: Any, gradient: Box) -> Any:
        """Have its gradient put in the box. Returns the tensor to go on with."""

    def unchanging(self, gradient: Any) -> Any:
        """The gradient, safe from changes in place. A backend that allows those may copy it."""
        return gradient

    def box(self, tensor: Any = None) -> Box:
        self.boxes.append(Box(None if tensor is None else self.kept(tensor)))
        return self.boxes[-1]

    def hook(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        def in_this_step(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if _this_thread.capture is self:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._patches.wrap(owner, name, in_this_step)

    @contextmanager
    def hooked(self, with_layers: bool) -> Iterator[None]:
        with self._patches:
            with self.listeners.guard("hooking into Keras's training step"):
                self.hook_backend()
                for method in compat.optimizer_methods("scale_loss"):
                    self.hook(*method, self._scale_loss)
                self.forward = Forward(self) if with_layers else None
            with temporarily(_this_thread, capture=self):
                try:
                    yield
                finally:
                    self._as_given.clear()
                    self._given.clear()  # JAX's tracers must not outlive their trace

    def aside(self) -> AbstractContextManager[None]:
        """What is called in the block is not noted."""
        return temporarily(_this_thread, capture=None)

    def note_pass(self, loss: Any, gradients: dict[int, Any]) -> None:
        boxes = {key: self.box(g if self.recording else None) for key, g in gradients.items()}
        calls = self.forward.take() if self.forward else None
        new = PassNote(self.box(loss), calls, boxes, self._scaled)
        for earlier, its_gradients in self._given.items():
            if any(gradients.get(key) is each for key, each in its_gradients.items()):
                new.includes.append(earlier)
        self._passes.append(new)
        self._given[new], self._scaled = gradients, False
        self._as_given[new] = {key: self.unchanging(each) for key, each in gradients.items()}

    def begin_update(
        self, optimizer: Any, variables: Sequence[Any], values: Sequence[Any], handed: Sequence[Any]
    ) -> UpdateNote:
        """Note the state before an update. Call where the optimizer's variables can be read."""
        keys = set(map(id, values))
        fresh = [p for p in self._passes[self._spent :] if keys & p.gradients.keys()]
        passes = fresh or [p for p in self._passes if keys & p.gradients.keys()][-1:]
        self._spent = len(self._passes)
        scalars = {
            "counter": keras_compat.batch_counter(optimizer),
            "learning_rate": keras_compat.learning_rate(optimizer),
        }
        if keras_compat.scales_loss(optimizer):
            scalars["loss_scale"] = optimizer.scale_loss(1.0)
        boxes = {name: self.box(value) for name, value in scalars.items()}
        update = UpdateNote(optimizer, list(variables), boxes, passes, [])
        given = {id(x): g for x, g in zip(values, handed, strict=True) if g is not None}
        if len(passes) > 1:
            self._narrow_down(update, given)
        with self.listeners.guard("taking the gradient's norm"):
            self._note_norms(update, dict(zip(map(id, values), variables, strict=True)), given)
        if not self.recording:
            return update
        for variable, value in zip(variables, values, strict=True):
            key, before = id(value), self.box(value)
            is_known = len(update.passes) == 1 and key in update.passes[0].gradients
            gradient = self.box(None if is_known else given.get(key))
            update.weights.append(WeightNote(variable, before, self.box(), key, gradient))
        return update

    def _note_norms(
        self, update: UpdateNote, variables: dict[int, Any], given: dict[int, Any]
    ) -> None:
        ops, inner = compat.keras().ops, keras_compat.inner_optimizer(update.optimizer)
        count = inner.gradient_accumulation_steps
        scale = update.scalars["loss_scale"].tensor if "loss_scale" in update.scalars else None

        def squares(gradients: dict[int, Any], limit: float | None = None) -> Box:
            found = []
            for key in given:
                gradient = ops.cast(ops.convert_to_tensor(gradients[key], sparse=False), "float32")
                gradient = gradient if scale is None else gradient / scale
                if count and inner.built:
                    so_far = ops.convert_to_tensor(
                        optimizers.accumulated_gradient(inner, variables[key])
                    )
                    gradient = (gradient + so_far) / count
                gradient = ops.clip(gradient, -limit, limit) if limit else gradient
                found.append(ops.vdot(ops.ravel(gradient), ops.ravel(gradient)))
            return self.box(ops.stack(found))

        if given:
            own = self._as_given[update.passes[0]] if len(update.passes) == 1 else given
            own = {key: own.get(key, gradient) for key, gradient in given.items()}
            is_changed = any(own[key] is not gradient for key, gradient in given.items())
            unclipped = handed = squares(own)
            if is_changed or inner.clipvalue:
                handed = squares(given, inner.clipvalue)
            update.squares = [unclipped, handed]

    def _narrow_down(self, update: UpdateNote, given: dict[int, Any]) -> None:
        """Keep the passes that gave the gradients, or take probes if identity does not tell."""
        own = [self._given[each] for each in update.passes]
        sources = [[i for i, x in enumerate(own) if x.get(key) is g] for key, g in given.items()]
        if all(sources):
            update.passes = [update.passes[i] for i in sorted(set[int]().union(*sources))]
        else:
            sizes = [math.prod(gradient.shape) for gradient in given.values()]
            keys = provenance.choose_probes(list(given), sizes)
            update.probes = [{k: self.box(x[k]) for k in keys if k in x} for x in (given, *own)]

    def end_update(self, update: UpdateNote, values: Sequence[Any]) -> None:
        if "loss_scale" in update.scalars:
            update.scalars["next_loss_scale"] = self.box(update.optimizer.scale_loss(1.0))
        for weight, value in zip(update.weights, values, strict=False):
            weight.after.tensor = self.kept(value)
        self.updates.append(update)

    def _scale_loss(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._scaled = True
        return original(*args, **kwargs)
