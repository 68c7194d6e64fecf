"""What the rest of gradsight calls."""

from collections.abc import Sequence
from typing import Any

from gradsight._core.adapter import Adapter, Attachment, DryRuns, Restricts, Taps
from gradsight._core.observer import Observer
from ..framework import KERAS
from ..names import Names
from . import capture, compat, fit, refusals
from .listener import FitListener


class KerasAdapter(Adapter, Taps, DryRuns, Restricts):
    tap = staticmethod(capture.tap)
    dry_run = staticmethod(refusals.dry_run)
    trace = staticmethod(refusals.trace)
    restrict = staticmethod(refusals.restrict)

    def claims(self, target: object) -> bool:
        return compat.is_ours(target, "Layer", "Variable")

    def is_optimizer(self, thing: object) -> bool:
        return compat.is_ours(thing, "Optimizer")

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        if not compat.backend():  # on TensorFlow there is nothing to hook here
            return Attachment(lambda: None)
        if not hasattr(*compat.layer_call()):
            observer.warn(
                "failure: keras",
                f"Keras on {compat.backend()} is recorded from version 3.16 on, and this is "
                f"{compat.keras().__version__}. Upgrade it, or use KERAS_BACKEND=tensorflow.",
            )
            return Attachment(lambda: None)
        if targets and observer.wants_ops():
            raise refusals.refusal("debug")
        listener = FitListener(Names(observer, targets), optimizers, KERAS)
        if all(getattr(target, "built", True) for target in targets):
            observer.announce(listener.names.shapes())
        return fit.attach(listener, targets)

    def count_optimizers(self) -> int:
        return 0  # none of them takes a step that can be checked


ADAPTER = KerasAdapter()
