"""The adapter for `tf.GradientTape`, eager or in `tf.function`, and so for Keras's `fit` too."""

import gc
from collections.abc import Sequence
from typing import Any

from gradsight._adapters.keras import layers
from gradsight._adapters.keras.compat import inner_optimizer
from gradsight._adapters.tensorflow.ops.eager.dry_run import dry_run, trace
from gradsight._adapters.tensorflow.restrict.keras_optimizer import restrict
from gradsight._adapters.tensorflow.tape import install, names, updates
from gradsight._adapters.tensorflow.tape.forward import tap
from gradsight._adapters.tensorflow.tape.install import follow_keras
from gradsight._adapters.tensorflow.tape.listener import Listener
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Attachment, Observer

__all__ = [
    "attach",
    "claims",
    "count_optimizers",
    "dry_run",
    "follow_keras",
    "restrict",
    "tap",
    "trace",
]


def claims(target: object) -> bool:
    return names.is_module(target) or names.is_variable(target)


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    for optimizer in optimizers:
        if not hasattr(optimizer, "apply_gradients"):
            raise GradsightError(
                f"optimizer= takes the optimizer objects that train the model, not {optimizer!r}. "
                "Leave it out to have them discovered."
            )
    listener = Listener(observer, targets, optimizers)
    if all(names.is_variable(t) or (layers.is_a(t, "Layer") and t.built) for t in targets):
        observer.announce(listener.names.shapes())
    models = [target for target in targets if not names.is_variable(target)]
    install.add(listener, [type(module) for model in models for module in names.modules_of(model)])

    def close() -> None:
        install.remove(listener)
        listener.report_unused_taps()

    return Attachment(close, listener.flush)


def count_optimizers() -> int:
    classes = tuple(owner for owner, _ in updates.update_methods() if "keras" in owner.__module__)
    made = (thing for thing in gc.get_objects() if issubclass(type(thing), classes))
    return len({id(inner_optimizer(optimizer)) for optimizer in made})
