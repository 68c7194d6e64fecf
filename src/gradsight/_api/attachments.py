"""Connects an observer to the adapters."""

from contextlib import ExitStack
from typing import Any

from gradsight._adapters import registry
from gradsight._core.adapter import Adapter, Attachment
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer

WHATEVER_TRAINS = object()  # as a target: every model and session that the program goes on to train


class Attachments:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._attachments: list[Attachment] = []
        self._closed = False

    def attach(self, target: Any, optimizer: Any = None) -> None:
        if target is WHATEVER_TRAINS:
            registry.when_in_play(self._attach_to_all)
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

    def _attach_to_all(self, adapter: Adapter | None) -> None:
        if self._closed:
            return
        self._report_failures()
        if adapter:
            with self._observer.guard("hooking into the framework"):
                self._attachments.append(adapter.attach(self._observer, [], []))

    def _report_failures(self) -> None:
        for framework, why in registry.failures.items():
            self._observer.warn(f"failure: {framework}", why)

    def flush(self) -> None:
        for attachment in self._attachments:
            attachment.flush()

    def close(self) -> None:
        self._closed = True
        with ExitStack() as cleanup:  # each is closed even if a warning is raised as an error
            while self._attachments:
                attachment = self._attachments.pop(0)
                cleanup.callback(attachment.close)
                cleanup.callback(attachment.flush)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
