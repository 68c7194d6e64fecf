"""TensorFlow's words for a fix: under `fit`, on a tape, in a session. It imports no framework."""

from dataclasses import replace

from gradsight._adapters.keras.framework import KERAS
from gradsight._core.framework import Framework, Wording

_IN_FIT = replace(
    KERAS.wording,
    hidden_layers="A layer, or its gradient, is out of the tape's sight inside tf.while_loop, "
    "tf.cond, tf.recompute_grad or a tf.function of its own, and when its weights are used without "
    "calling it. Call the layer directly under the tape, or mark its result with gs.tap.",
    unseen_pass="Use a tf.GradientTape, and call watch before the function that holds it is first "
    "called.",
    unused_tap="Call gs.tap on a real tensor, inside the tape's block.",
)
_ON_A_TAPE = replace(
    _IN_FIT,
    logit_loss="a loss on logits (from_logits=True, or tf.nn's *_cross_entropy_with_logits)",
    squeeze="tf.squeeze(prediction, -1)",
    leaky_activation="tf.nn.leaky_relu",
    gradient_breaks="stop_gradient, .numpy(), argmax, round, a cast, or work outside the tape",
    as_rescaling_does="",
    add_activation="Apply tf.nn.relu after each but the last of them.",
    initialise_at_random=Wording.initialise_at_random,
)
_IN_A_SESSION = replace(
    _ON_A_TAPE,
    check_arguments="train_op, feed_dict=...",
    penalty_factor=Wording.penalty_factor,
    logit_loss="one of tf.nn's *_cross_entropy_with_logits",
    he_initializer="with tf.compat.v1.variance_scaling_initializer(2.0)",
    clip_gradients="pass the gradients through tf.clip_by_global_norm",
    gradient_breaks="stop_gradient, py_func, argmax, round or a cast to integers",
    with_more_epochs="",
    as_early_stopping_does="",
    hand_over_weights="Add them to var_list. To freeze a variable, make it with trainable=False.",
)
FIT = replace(KERAS, wording=_IN_FIT)
TAPE = Framework("tensorflow", _ON_A_TAPE)
SESSION = Framework("tf.compat.v1", _IN_A_SESSION, records_ops=True)
