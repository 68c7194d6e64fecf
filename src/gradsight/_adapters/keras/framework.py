"""Keras's words for a fix, on any backend. It imports no framework."""

from gradsight._core.framework import Framework, Wording

_WORDING = Wording(
    check_arguments="model, x, y",
    learning_rate="learning_rate=",
    penalty_factor="the regularizers' factors, or the optimizer's weight_decay=,",
    logit_loss="the loss with from_logits=True",
    squeeze="keras.ops.squeeze(prediction, -1)",
    leaky_activation="'leaky_relu' or 'gelu'",
    he_initializer='with kernel_initializer="he_normal"',
    clip_gradients="give the optimizer global_clipnorm=1.0",
    gradient_breaks="stop_gradient, argmax, round, a cast to integers or a NumPy call",
    with_more_epochs=", with more epochs",
    as_early_stopping_does=", as EarlyStopping(restore_best_weights=True) does",
    as_rescaling_does=", as a Rescaling or Normalization layer does",
    add_activation="Give each but the last of them an activation, such as activation='relu'.",
    initialise_at_random="Leave kernel_initializer at its default, or use 'he_normal'.",
    hand_over_weights="Give model.trainable_variables, read after the model is built, to both the "
    "tape and the optimizer. To freeze a layer, set trainable=False.",
    hand_over_gradient="See that the tape watches it, and that gradients and variables are paired "
    "in order.",
    pick_rows="gs.gradients(loss, [rows]) gives those rows' gradient in a graph; under a tape, "
    "gather them from the variable's gradient.",
    sync_replicas="Make the model and its optimizer under strategy.scope(), and let the optimizer "
    "sum the gradients.",
    training_mode="Call the model with training=True, and hand `training` on to its layers.",
    causal_mask="Give every self-attention layer a causal mask, with use_causal_mask=True.",
    keep_float32="Use a mixed policy, such as 'mixed_bfloat16', which keeps the weights in "
    "float32.",
    match_loss_scale="Differentiate optimizer.scale_loss(loss), and hand those gradients to that "
    "optimizer. With tf_keras, use get_scaled_loss and get_unscaled_gradients.",
    hidden_layers="A layer is out of sight outside the loss's own computation, and on JAX inside "
    "scan, cond, remat or its own jit. Call the layer directly, or leave it out with exclude=.",
    unseen_pass="In train_step, get them by calling loss.backward() on torch, and "
    "jax.value_and_grad or jax.grad on JAX.",
)
KERAS = Framework("keras", _WORDING)
