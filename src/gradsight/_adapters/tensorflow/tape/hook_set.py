"""The watchers that are listening. The hooks are shared by them all."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from gradsight._adapters.tensorflow.tape import compat
from gradsight._adapters.tensorflow.tape.step_outputs import Note, StepOutput
from gradsight._capture.patches import Patches
from gradsight._core.observer import Guard
from gradsight._core.tensors import Array

if TYPE_CHECKING:
    from gradsight._adapters.tensorflow.tape.listener import Listener

listeners: list["Listener"] = []


class _Thread(threading.local):
    at_work = False


_this_thread = _Thread()


def wants(notes: Sequence[Note]) -> bool:
    """Whether anyone will record the steps that these notes are about to describe."""
    with guard("choosing the steps to record"):
        return any(listener.wants(notes) for listener in listeners)
    return False


def may_record() -> bool:
    """The same, before it is known which optimizer the next step belongs to."""
    return any(listener.may_record() for listener in listeners)


def wants_ops() -> bool:
    return any(listener.observer.wants_ops() for listener in listeners)


def offer(values: Array) -> Any:
    """The values, if anyone has room for them. Else their `Summary`."""
    with guard("summarising an op's output"):
        answers = [x.observer.offer(values) for x in listeners if x.observer.wants_ops()]
        if answers and not any(answer is values for answer in answers):
            return answers[0]
    return values


def receive(step_output: StepOutput) -> None:
    for listener in list(listeners):
        with work(listener, "reading a training step"):
            listener.receive(step_output)


def settle() -> None:
    """Say that no more assignments belong to the step under way."""
    for listener in list(listeners):
        listener.flush()


def warn(topic: str, message: str, weights: Sequence[Any] | None = None) -> None:
    """Warn those who watch any of these weights, or everyone."""
    for listener in list(listeners):
        if weights is None or listener.names.concern(weights):
            listener.observer.warn(topic, message)


class _Work(Guard):
    def __enter__(self) -> None:
        self._earlier, _this_thread.at_work = _this_thread.at_work, True

    def __exit__(self, *failure: Any) -> bool:
        _this_thread.at_work = self._earlier
        return super().__exit__(*failure)


def work(listener: "Listener", task: str) -> Guard:
    return _Work(listener.observer, task)


def guard(task: str) -> AbstractContextManager[None]:
    """`Observer.guard` for work that is done once for all."""
    return work(listeners[-1], task) if listeners else working()


def at_work() -> bool:
    """Whether the code now running on this thread is ours, and no part of the step."""
    return _this_thread.at_work


@contextmanager
def working(ours: bool = True) -> Iterator[None]:
    earlier, _this_thread.at_work = _this_thread.at_work, ours
    try:
        yield
    finally:
        _this_thread.at_work = earlier


def hook(patches: Patches, owner: Any, attribute: str, around: Callable[..., Any]) -> None:
    compat.unconverted(patches.wrap(owner, attribute, compat.unconverted(around)))


def out_of_reach() -> bool:
    """Whether code is being built for a session or a SavedModel, and must be left as it is."""
    return not tf.executing_eagerly() and (
        not tf.compat.v1.executing_eagerly_outside_functions()
        or not tf.compat.v1.get_default_graph().building_function
        or compat.in_save_context()
    )
