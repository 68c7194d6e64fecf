"""What the rest of gradsight calls, for eager code and `tf.function`."""

from collections.abc import Sequence
from typing import Any

from gradsight._adapters.keras import layers
from gradsight._core.adapter import Adapter, Attachment, DryRuns, Restricts, Taps
from gradsight._core.observer import Observer
from ..ops.eager import dry_run
from ..ops.eager.replay import replay
from ..restrict import keras_optimizer
from . import forward, install, names, updates
from .hook_set import HOOKS
from .listener import TapeListener


class TapeAdapter(Adapter, Taps, DryRuns, Restricts):
    tap = staticmethod(forward.tap)
    trace = staticmethod(dry_run.trace)
    dry_run = staticmethod(dry_run.dry_run)
    restrict = staticmethod(keras_optimizer.restrict)

    def claims(self, target: object) -> bool:
        return names.is_module(target) or names.is_variable(target)

    def is_optimizer(self, thing: object) -> bool:
        return hasattr(thing, "apply_gradients")

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        listener = TapeListener(names.Names(observer, targets), optimizers, replay)
        if all(names.is_variable(t) or (layers.is_a(t, "Layer") and t.built) for t in targets):
            observer.announce(listener.names.shapes())
        attachment = HOOKS.attach(listener, install.install)
        models = filter(names.is_module, targets)
        modules = (each for x in models for each in (x, *listener.names.descendants(x)))
        install.follow_modules(map(type, modules))
        return attachment

    def count_optimizers(self) -> int:
        return sum(hasattr(each, "iterations") for each in updates.living_optimizers())


ADAPTER = TapeAdapter()
