"""The listeners that the hooks share, and what the hooks ask of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras.listener import KerasListener
from gradsight._capture.hook_set import HookSet
from gradsight._capture.patches import Patches
from . import compat
from .names import Names
from .step_outputs import Note, StepOutput


class Receiver(KerasListener, ABC):
    """What the hooks need of `TapeListener`, which imports them."""

    names: Names

    @abstractmethod
    def wants(self, notes: Sequence[Note]) -> bool:
        """Whether it will record the steps that these notes are about to describe."""

    @abstractmethod
    def receive(self, step_output: StepOutput) -> None: ...

    @abstractmethod
    def settle(self) -> None:
        """No more assignments belong to the step under way."""

    @abstractmethod
    def note_eager_tape(self, unused: Any | None) -> None:
        """A tape has opened. `unused` is the last tape's forward log, if it gave no gradient."""

    @abstractmethod
    def explain_no_gradient(self, optimizer: Any, weights: Sequence[Any], loss: Any) -> None:
        """The optimizer is about to refuse a step. `loss` is that of the latest pass."""


HOOKS: HookSet[Receiver] = HookSet()


def wants(notes: Sequence[Note]) -> bool:
    with HOOKS.guard("choosing the steps to record"):
        return any(listener.wants(notes) for listener in HOOKS.listeners)
    return False


def wants_incidents() -> bool:
    return any(listener.observer.wants_incidents for listener in HOOKS.listeners)


def may_record() -> bool:
    """As `wants`, before it is known which optimizer the next step belongs to."""
    return any(listener.steps.is_due for listener in HOOKS.listeners)


def receive(step_output: StepOutput) -> None:
    HOOKS.broadcast("reading a training step", lambda listener: listener.receive(step_output))


def settle() -> None:
    """Say that no more assignments belong to the step under way."""
    HOOKS.broadcast("reading a training step", lambda listener: listener.settle())


def warn(topic: str, message: str, weights: Sequence[Any] | None = None) -> None:
    """Warn those who watch any of these weights, or everyone."""
    for listener in HOOKS.listeners:
        if weights is None or listener.names.concern(weights):
            listener.observer.warn(topic, message)


def hook(patches: Patches, owner: Any, attribute: str, around: Callable[..., Any]) -> None:
    """As `patches.wrap`, with AutoGraph kept out of the wrapper."""
    compat.unconverted(patches.wrap(owner, attribute, compat.unconverted(around)))


def out_of_reach() -> bool:
    """Whether code is being built for a session or a SavedModel, and must be left as it is."""
    return not tf.executing_eagerly() and (
        not tf.compat.v1.executing_eagerly_outside_functions()
        or not tf.compat.v1.get_default_graph().building_function
        or compat.in_save_context()
    )
