"""The ways of training the branched network."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import keras

from tests.conformance.branched import in_keras


@dataclass
class Mode:
    train: Callable
    options: dict = field(default_factory=dict)  # `micro_batches` and `clips`
    names: dict = field(default_factory=dict)  # where they differ from the reference's
    laid_out: Callable = lambda name, values: values
    sums_losses: bool = False
    has_layers: bool = True


PLAIN, CLIPPED, ACCUMULATED = {}, {"clips": True}, {"micro_batches": 2}
BOTH = CLIPPED | ACCUMULATED
BACKEND = os.environ["KERAS_BACKEND"]
MODES = {
    f"keras-on-{BACKEND}": Mode(partial(in_keras.fit, keras)),
    f"keras-on-{BACKEND}-accumulated-clipped": Mode(partial(in_keras.fit, keras), BOTH),
}
if BACKEND == "tensorflow":
    import tensorflow as tf
    import tf_keras

    from tests.conformance.branched import in_session, in_torch

    tape = partial(in_keras.tape_loop, keras)
    torch = {"names": in_torch.NAMES, "laid_out": in_torch.laid_out, "sums_losses": True}
    graph = {"names": in_session.NAMES, "has_layers": False}
    MODES |= {
        "keras-xla": Mode(partial(in_keras.fit, keras, jit_compile=True)),
        "tf_keras": Mode(partial(in_keras.fit, tf_keras)),
        "tape-eager-clipped": Mode(partial(tape, compiled=lambda step: step), CLIPPED),
        "tape-function-accumulated": Mode(partial(tape, compiled=tf.function), ACCUMULATED),
        "torch": Mode(in_torch.train, PLAIN, **torch),
        "torch-accumulated-clipped": Mode(in_torch.train, BOTH, **torch),
        "session-resource": Mode(partial(in_session.train, "resource"), PLAIN, **graph),
        "session-ref-clipped": Mode(partial(in_session.train, "ref"), CLIPPED, **graph),
    }
