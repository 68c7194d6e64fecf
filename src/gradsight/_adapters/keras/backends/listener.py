"""Turns the notes of `train_step` into events, for each observer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from gradsight._capture import provenance
from gradsight._capture.events import BackwardPass, WeightUpdate
from gradsight._capture.hook_set import Listeners
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import MicroBatch
from gradsight._core.tensors import TARGET, Array, Values, change_since
from .. import layers, optimizers
from ..calls import WiredCall, add_calls
from ..compat import inner_optimizer
from ..listener import KerasListener
from ..measures import MASK
from . import compat


@dataclass(eq=False)
class Box:
    """A slot for a tensor. A traced step fills its boxes anew each time that it runs."""

    tensor: Any = None

    def array(self) -> Array:
        return compat.keras().ops.convert_to_numpy(self.tensor)

    def values(self) -> Values:
        """A large tensor on a GPU stays there."""
        module = "gradsight._adapters.torch.tensors.device"
        if compat.backend() == "jax":
            module = "gradsight._adapters.jax.device"
        return import_module(module).on_device(self.tensor) or self.array()


def read(box: Box | None) -> Values | None:
    return None if box is None or box.tensor is None else box.values()


def _sample(box: Box) -> Array:
    values = box.array()
    return values.ravel()[:: provenance.stride_for(values.size)]


@dataclass(eq=False)
class PassNote:
    """A forward and a backward pass. Gradients are keyed by the `id` of the weight's tensor."""

    loss: Box
    calls: list[WiredCall] | None  # None if layers were not followed
    gradients: dict[int, Box]
    is_scaled: bool
    includes: list["PassNote"] = field(default_factory=list)  # whose `.grad` it was added to


@dataclass(eq=False)
class WeightNote:
    variable: Any
    before: Box
    after: Box
    key: int  # as in `PassNote.gradients`
    handed: Box


@dataclass(eq=False)
class UpdateNote:
    optimizer: Any
    variables: list[Any]
    scalars: dict[str, Box]
    passes: list[PassNote]
    weights: list[WeightNote]  # none on a step that is not recorded
    squares: list[Box] = field(default_factory=list)  # of each gradient, then as it was handed on
    # Where only values can tell which of the passes count: a few handed gradients, then each one's.
    probes: list[dict[int, Box]] = field(default_factory=list)


# Given a listener and a step's loss: that step, as it can be taken again.
ToReplay = Callable[["FitListener", float | None], MicroBatch]


class FitListener(KerasListener):
    is_replaying = False  # a micro-batch, which is then a step by itself

    def receive(self, notes: list[UpdateNote], logs: Any, to_replay: ToReplay | None) -> None:
        if sum(self._receive(note, to_replay) for note in notes):
            self.log_metrics(logs)

    def _receive(self, note: UpdateNote, to_replay: ToReplay | None) -> bool:
        """Whether this update ends a recorded step."""
        if not self.follows(note.optimizer, note.variables):
            return False
        scalars = {name: float(box.array()) for name, box in note.scalars.items()}
        update, scale = self.new_update(note.optimizer, scalars), scalars.get("loss_scale", 1.0)
        if self.is_replaying:
            update.micro_batches, update.micro_batch = 1, 0
            update.scalars = {**update.scalars, "skipped": 0}
        is_recorded = bool(note.weights) and self.steps.wants_step(update.optimizer)
        with self.observer.guard("reading a training step"):  # the count survives a failure here
            passes, is_plain = self._applied(note, update.optimizer)
            update.passes = [self._backward_pass(each, scale, is_recorded) for each in passes]
            if note.squares and is_plain:
                own, handed = (box.array().tolist() for box in note.squares)
                norms = optimizers.norm_scalars(update.optimizer, own, handed, scale)
                update.scalars = {**update.scalars, **norms}
            if to_replay:
                losses = [
                    float(x.loss) / float(x.scale) for x in update.passes if x.loss is not None
                ]
                update.to_replay = lambda: [to_replay(self, sum(losses) if losses else None)]
            if is_recorded:
                self.names.discover([], note.variables)
                update.weights = self._weight_updates(note, passes, is_plain, scale)
                self.remember_weights(update.optimizer, note.variables)
        return self.steps.update(update) and self.steps.recorded_last

    def _applied(self, note: UpdateNote, optimizer: Any) -> tuple[list[PassNote], bool]:
        """The passes that the update applied, and whether it was handed their sum or mean."""
        if not note.probes:
            return note.passes, True
        given, *own = ({key: _sample(box) for key, box in each.items()} for each in note.probes)
        rounding = provenance.rounding_of(min(x.itemsize for x in given.values()))
        with suppress(provenance.Mismatch):
            if match := provenance.match(own, given, rounding):
                chosen = [note.passes[place] for place in match.passes]
                chosen += [earlier for each in chosen for earlier in each.includes]
                return [each for each in note.passes if each in chosen], match.is_plain
            if provenance.are_non_finite(own):
                return note.passes, True
        self.steps.warn_of_unknown_passes(optimizer)
        return [], False

    def _weight_updates(
        self, note: UpdateNote, passes: list[PassNote], is_plain: bool, scale: float
    ) -> Iterator[WeightUpdate]:
        for each in note.weights:
            if weight := self.wanted(each.variable):
                before = each.before.values()
                new = WeightUpdate(weight, before, change_since(before, each.after.values()))
                own = [backward for backward in passes if each.key in backward.gradients]
                if len(own) == 1:  # what the optimizer is handed may be clipped already
                    its_scale = scale if own[0].is_scaled else 1.0
                    new = new._replace(gradient=read(own[0].gradients[each.key]), scale=its_scale)
                elif is_plain:
                    new = new._replace(gradient=read(each.handed), scale=scale)
                elif own:
                    self.steps.warn_of_changed_gradients(inner_optimizer(note.optimizer))
                yield new

    def _backward_pass(self, note: PassNote, scale: float, is_recorded: bool) -> BackwardPass:
        loss = float(note.loss.array().sum())
        backward = BackwardPass(self.observer, loss, scale if note.is_scaled else 1.0, is_recorded)
        backward.sees_layers = note.calls is not None
        if is_recorded and note.calls:
            with self.observer.guard("reading a training step"):
                add_calls(backward, note.calls, self.names, self.observer, read)
                for call in note.calls:
                    self._report_limits(call, backward)
        return backward

    def _report_limits(self, call: WiredCall, backward: BackwardPass) -> None:
        """Report a wanted layer or tap that was out of sight, and a recurrent layer's states."""
        subject = call.subject
        name = subject if isinstance(subject, str) else self.names.of(subject)
        if not name or call.is_input or name in (TARGET, MASK) or not self.names.wants(subject):
            return
        if not call.outputs:
            backward.hidden.append(name)
        if layers.is_a(subject, "RNN"):
            self.observer.warn(
                "time",
                f"the states of recurrent layers such as {name!r} are not recorded through time "
                f"on {compat.backend()}. Their outputs and gates are. For time profiles, run "
                "with KERAS_BACKEND=tensorflow.",
            )


class ModelListeners(Listeners[FitListener]):
    """The listeners of one model's `train_function`."""

    def __init__(self, listeners: list[FitListener]) -> None:
        self.listeners = tuple(listeners)
        self._optimizers: IdentityMap[None] = IdentityMap()

    def wants_step(self) -> bool:
        """Whether to record the next step. The first always is, as its number is not yet known."""
        pairs = ((each.steps, known) for each in self.listeners for known in self._optimizers)
        due = (steps.is_counting(known) and steps.wants_step(known) for steps, known in pairs)
        return not self._optimizers or any(due)

    def wants(self, subject: Any) -> bool:
        return any(listener.names.wants(subject) for listener in self.listeners)

    @property
    def wants_incidents(self) -> bool:
        return any(listener.observer.wants_incidents for listener in self.listeners)

    def receive(
        self, updates: list[UpdateNote], logs: Any, to_replay: ToReplay | None = None
    ) -> None:
        if not updates:
            self.warn(
                "no update",
                "a call of train_step is not recorded, because it did not update through a Keras "
                "optimizer's apply or stateless_apply, outside any jax.lax.cond or scan.",
            )
        self._optimizers.update((inner_optimizer(update.optimizer), None) for update in updates)
        self.broadcast(
            "reading a training step", lambda each: each.receive(updates, logs, to_replay)
        )
