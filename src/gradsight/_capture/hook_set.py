"""Keeps one adapter's hooks in place for as long as any observer listens to them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

from gradsight._core.adapter import Attachment
from gradsight._core.framework import Framework
from gradsight._core.guard import Guard, as_users_code
from gradsight._core.observer import Observer
from gradsight._core.tensors import Array
from .assembler import StepAssembler
from .patches import Patches

Install = Callable[[Patches], None]


class Listener:
    """One observer's end of an adapter's hooks. A subclass turns what they see into events."""

    def __init__(self, observer: Observer, framework: Framework) -> None:
        self.observer = observer
        self.steps = StepAssembler(observer, framework)

    def flush(self) -> None:
        """End a step that has no call to mark its end, as one by hand has none."""

    def conclude(self) -> None:
        """No step is to come. Called once the hooks have stopped calling."""

    def release(self) -> None:
        """Let go of the program's objects. Called after `conclude`."""

    def new_op_log(self) -> Any | None:
        """For an eager framework: an object whose `install(patches)` hooks every op."""


L = TypeVar("L", bound=Listener)


class Listeners(Generic[L]):
    listeners: tuple[L, ...] = ()  # replaced whole, so a hook reads it without a lock

    def broadcast(self, task: str, event: Callable[[L], None]) -> None:
        for listener in self.listeners:
            with listener.observer.guard(task):
                event(listener)

    def guard(self, task: str) -> Guard:
        """For work that is done once for all listeners."""
        return Guard(self.warn, task)

    def warn(self, topic: str, message: str) -> None:
        for listener in self.listeners:
            listener.observer.warn(topic, message)


class HookSet(Listeners[L]):
    """Listeners share the hooks, so they can come and go in any order and leave nothing behind."""

    def __init__(self) -> None:
        self.patches: Patches | None = None
        self.op_log: Any | None = None
        self._op_patches = Patches()
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):  # Windows has no fork
            os.register_at_fork(after_in_child=self._forget_listeners)

    def attach(self, listener: L, install: Install) -> Attachment:
        """`install` is called unless the hooks are in place already."""
        with self._lock:
            self._listen((*self.listeners, listener), install)
            self.sync_op_recording()

        def close() -> None:
            with self._lock:
                others = tuple(other for other in self.listeners if other is not listener)
                self.listeners = others
                self.sync_op_recording()
                self._listen(others, install)
            try:
                with listener.observer.guard("examining the last batches"):
                    listener.conclude()
            finally:
                listener.release()
            listener.steps.close()

        def flush() -> None:
            with listener.observer.guard("reading a training step"):
                listener.flush()

        return Attachment(close, flush)

    @contextmanager
    def alone(self, listener: L, install: Install) -> Iterator[None]:
        """In the block this is the only listener, and no op is logged until it asks for that."""
        with self._lock:
            self.broadcast("reading a training step", lambda other: other.flush())
            others, op_log = self.listeners, self.op_log
            self.record_ops(None)
            self._listen((listener,), install)
        try:
            with as_users_code():
                yield
        finally:
            with self._lock:
                self.record_ops(None)
                self._listen(others, install)
                self.record_ops(op_log)

    @contextmanager
    def dry_step(self, op_log: Any) -> Iterator[None]:
        """Around one step within `alone`: log its ops if they are wanted, and see that it ends."""
        self.record_ops(op_log if self.wants_ops() else None)
        try:
            yield
            self.listeners[0].flush()
        finally:
            self.record_ops(None)

    def wants_ops(self) -> bool:
        return any(listener.observer.wants_ops() for listener in self.listeners)

    def wants_more_ops(self, count: int, has_gradients: bool) -> bool:
        observers = (x.observer for x in self.listeners if x.observer.wants_ops())
        return any(each.wants_more_ops(count, has_gradients) for each in observers)

    def offer(self, values: Array) -> Any:
        """An op's output, if any observer has room for it. Else its `Summary`."""
        answers = [x.observer.offer(values) for x in self.listeners if x.observer.wants_ops()]
        return values if not answers or any(each is values for each in answers) else answers[0]

    def sync_op_recording(self) -> None:
        """Log ops for as long as any observer wants them. Call it after each step."""
        if (is_wanted := self.wants_ops()) != (self.op_log is not None):
            self.record_ops(self.listeners[0].new_op_log() if is_wanted else None)

    def record_ops(self, op_log: Any | None) -> None:
        """Send ops to this log from now on, or to none."""
        with self._lock:
            self._op_patches.close()
            self.op_log, self._op_patches = op_log, Patches()
            if op_log is not None:
                op_log.install(self._op_patches)

    def _listen(self, listeners: tuple[L, ...], install: Install) -> None:
        if listeners and self.patches is None:
            with ExitStack() as on_failure:
                on_failure.push(patches := Patches())
                install(patches)
                on_failure.pop_all()
            self.patches = patches
        elif not listeners and self.patches is not None:
            patches, self.patches = self.patches, None
            patches.close()
        self.listeners = listeners

    def _forget_listeners(self) -> None:
        """A forked child, such as a data loader's worker, records nothing for its parent."""
        self.listeners, self._lock = (), threading.RLock()
