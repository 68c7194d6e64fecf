"""The adapter for `tf.GradientTape`, eager or in `tf.function`, and so for Keras's `fit` too.

Hooks note each layer's output (forward.py), add those to the step's own gradient call (backward.py)
and read the weights around the update (updates.py). What they find travels as parcels (parcels.py)
out of any `tf.function` (functions.py) to each observer's listener (listener.py).
Under `tf.distribute`, the replicas' parcels wait (replicas.py) and travel as one (distribute.py).
"""

import gc
from collections.abc import Sequence
from typing import Any

from gradsight._core.errors import GradsightError
from gradsight._core.observer import Attachment, Observer
from gradsight._frameworks.keras import layers
from gradsight._frameworks.keras.private import inner_optimizer
from gradsight._frameworks.tf_eager import hooks, names, updates
from gradsight._frameworks.tf_eager.forward import tap
from gradsight._frameworks.tf_eager.hooks import follow_keras
from gradsight._frameworks.tf_eager.listener import Listener
from gradsight._frameworks.tf_eager.rehearsal import rehearse, trace
from gradsight._frameworks.tf_eager.restriction import restrict

__all__ = [
    "attach",
    "claims",
    "count_optimizers",
    "follow_keras",
    "rehearse",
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
    hooks.add(listener, [type(module) for model in models for module in names.modules_of(model)])

    def close() -> None:
        hooks.remove(listener)
        listener.report_unused_taps()

    return Attachment(close, listener.flush)


def count_optimizers() -> int:
    classes = tuple(owner for owner, _ in updates.update_methods() if "keras" in owner.__module__)
    made = (thing for thing in gc.get_objects() if issubclass(type(thing), classes))
    return len({id(inner_optimizer(optimizer)) for optimizer in made})
