"""Connects an observer to the adapters."""

import atexit
import multiprocessing.util
from abc import ABC, abstractmethod
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from gradsight._adapters import registry
from gradsight._core.adapter import Adapter, Attachment
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer

WHATEVER_TRAINS = object()  # as a target: every model and session that the program goes on to train


class Observing(ABC):
    """An observer's lifetime: until `close`, the end of its block, or the program's exit."""

    def __init__(self, observer: Observer) -> None:
        self._attachments = Attachments(observer)
        atexit.register(self.close)
        if multiprocessing.parent_process():  # a forked worker ends without exit handlers
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    @abstractmethod
    def _finish(self, complain: bool) -> None:
        """Called once, with the hooks gone. `complain` asks for a warning if nothing was seen."""

    def close(self) -> None:
        """Finish, and undo every hook. This is also done at exit."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._attachments.is_closed:
            atexit.unregister(self.close)
            try:
                self._attachments.close()
            finally:  # a warning may have been raised as an error
                self._finish(complain=error_type is None)  # an exception explains itself


class Attachments:
    """One observer's hooks in each framework, flushed and closed together."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._attachments: list[Attachment] = []
        self.is_closed = False

    def attach(self, target: Any, optimizer: Any = None) -> None:
        if target is WHATEVER_TRAINS:
            registry.when_in_play(partial(self._attach_to_all, _listed(optimizer)))
            return
        targets = _listed(target)
        adapters = {registry.for_target(each) for each in targets or [target]}
        if len(adapters) > 1:
            raise GradsightError("These targets are trained in different ways. Watch each alone.")
        self._report_failures()
        if adapter := adapters.pop():
            if not all(map(adapter.is_optimizer, _listed(optimizer))):
                raise GradsightError(
                    "optimizer= takes the optimizer objects that train the model, not "
                    f"{optimizer!r}. Leave it out to have them discovered."
                )
            self._attachments.append(adapter.attach(self._observer, targets, _listed(optimizer)))

    def _attach_to_all(self, optimizers: list[Any], adapter: Adapter | None) -> None:
        if self.is_closed:
            return
        self._report_failures()
        if adapter and all(map(adapter.is_optimizer, optimizers)):
            with self._observer.guard("hooking into the framework"):
                self._attachments.append(adapter.attach(self._observer, [], optimizers))

    def _report_failures(self) -> None:
        for framework, why in registry.failures.items():
            self._observer.warn(f"failure: {framework}", why)

    def flush(self) -> None:
        for attachment in self._attachments:
            attachment.flush()

    def close(self) -> None:
        self.is_closed = True
        with ExitStack() as cleanup:  # each is closed even if a warning is raised as an error
            while self._attachments:
                attachment = self._attachments.pop(0)
                cleanup.callback(attachment.close)
                cleanup.callback(attachment.flush)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
