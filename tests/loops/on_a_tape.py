"""A generated loop, as TensorFlow's users write it."""

import keras
import numpy as np
import tensorflow as tf

from tests.loops import programs
from tests.loops.programs import Accumulate, Clip, Discard, Evaluate, Measure


class EagerJob:
    names = ("hidden/kernel", "hidden/bias", "out/kernel", "out/bias")
    combine_losses = staticmethod(np.mean)
    as_stored = staticmethod(np.transpose)

    def __init__(self, loop, weights):
        hidden, out = keras.layers.Dense(20, name="hidden"), keras.layers.Dense(3, name="out")
        self.model = keras.Sequential(
            [keras.Input((4,)), hidden, keras.layers.Activation("tanh"), out]
        )
        self.model.set_weights(list(map(np.transpose, weights)))
        self.loop, self.optimizers = loop, {}
        for step in loop.steps:
            optimizer = keras.optimizers.SGD(programs.RATE, name=loop.optimizer(step))
            if loop.is_scaled:
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer, programs.SCALE)
            optimizer.build(self.variables(step))
            self.optimizers[loop.optimizer(step)] = optimizer

    def weights(self):
        return list(map(np.transpose, self.model.get_weights()))

    def variables(self, step):
        return [self.model.weights[place] for place in self.loop.trained(step)]

    @staticmethod
    def may_warn(step):
        """Where a layer is out of sight, or gradients are clipped where no hook sees it."""
        moves = [move for move in programs.counted(step) if type(move) in (Accumulate, Clip)]
        batches = [place for place, move in enumerate(moves) if isinstance(move, Accumulate)]
        clips = [(place, move) for place, move in enumerate(moves) if isinstance(move, Clip)]
        return any(moves[place].is_checkpointed for place in batches) or any(
            place < batches[-1] or (clip.how == "hand" and (len(batches) > 1 or len(clips) > 1))
            for place, clip in clips
        )

    def take(self, step):
        total, optimizer = None, self.optimizers[self.loop.optimizer(step)]
        for move in step.moves:
            match move:
                case Accumulate():
                    new = self.accumulate(move, step)
                    total = new if total is None else list(map(tf.add, total, new))
                case Measure(seed, last_layer_only):
                    with tf.GradientTape() as tape:
                        loss = self.loss(*programs.batch(seed))
                    tape.gradient(loss, self.model.weights[2 * last_layer_only :])
                case Discard():
                    total = None
                case Clip(how, limit) if total:
                    total = clipped(total, how, limit * programs.SCALE**self.loop.is_scaled)
                case Evaluate(seed):
                    with tf.GradientTape():
                        self.loss(*programs.batch(seed))
        if not step.is_skipped:
            optimizer.apply(total, self.variables(step))

    def accumulate(self, move, step):
        return self.gradients(*programs.batch(move.seed), move.is_checkpointed, move.measured, step)

    def gradients(self, x, y, is_checkpointed, measured, step):
        with tf.GradientTape(persistent=bool(measured)) as tape:
            loss = self.loss(x, y, is_checkpointed)
            other, scaled = loss**2, self.optimizers[self.loop.optimizer(step)].scale_loss(loss)
        if measured == "before":
            tape.gradient(other, self.model.weights[2])
        gradients = tape.gradient(scaled, self.variables(step))
        if measured == "after":
            tape.gradient(other, self.model.weights[2])
        return gradients

    def loss(self, x, y, is_checkpointed=False):
        model = tf.recompute_grad(lambda x: self.model(x)) if is_checkpointed else self.model
        return tf.reduce_mean((model(tf.convert_to_tensor(x)) - y) ** 2)


class TracedSteps(EagerJob):
    """Each whole step is one tf.function."""

    def take(self, step):
        tf.function(lambda: EagerJob.take(self, step), autograph=False)()


class TracedGradients(EagerJob):
    """One tf.function gives the micro-batches' gradients, and Python does the rest."""

    def __init__(self, loop, weights):
        super().__init__(loop, weights)
        self.functions = {}

    def accumulate(self, move, step):
        how = move.is_checkpointed, move.measured
        key = how, self.loop.optimizer(step)
        if key not in self.functions:
            self.functions[key] = tf.function(
                lambda x, y: self.gradients(x, y, *how, step),
                [tf.TensorSpec([None, 4]), tf.TensorSpec([None, 3])],
                autograph=False,
            )
        return self.functions[key](*programs.batch(move.seed))


def clipped(gradients, how, limit):
    if how == "norm":
        return tf.clip_by_global_norm(gradients, limit)[0]
    if how == "value":
        return [tf.clip_by_value(each, -limit, limit) for each in gradients]
    factor = limit / tf.maximum(tf.linalg.global_norm(gradients), limit)
    return [factor * each for each in gradients]
