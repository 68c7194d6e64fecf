"""JAX's words for a fix. It imports no framework."""

from gradsight._core.framework import Framework, Wording

_WORDING = Wording(
    check_arguments="train_step, state, batch",
    learning_rate="learning_rate=",
    logit_loss="one of optax's cross-entropies, which take logits",
    squeeze="prediction.squeeze(-1)",
    leaky_activation="jax.nn.leaky_relu or jax.nn.gelu",
    he_initializer="with kernel_init=jax.nn.initializers.he_normal()",
    clip_gradients="chain optax.clip_by_global_norm(1.0) before the optimizer",
    gradient_breaks="stop_gradient, argmax, round or a cast to integers",
    initialise_at_random="Leave kernel_init at its default.",
    training_mode="Call model.train(), or pass deterministic=False and use_running_average=False.",
    keep_float32="Keep param_dtype at float32, and set only dtype to half precision.",
    hidden_layers="A layer is out of sight inside cond, while_loop, shard_map and custom_vjp, and "
    "in a jitted function that was first traced outside the gradient. Tap its result, or leave it "
    "out with exclude=.",
    unseen_pass="Get them from jax.grad or jax.value_and_grad, for the same tree of weights.",
    unused_tap="Use what gs.tap returns, inside the function that is differentiated.",
)
JAX = Framework(
    "jax",
    _WORDING,
    captures_ops=False,
    counts_optimizers=False,
    unrecorded_faults=(
        "target-leak",
        "eval-mode",
        "attention-collapse",
        "router-collapse",
        "loss-scale-mismatch",
    ),
)
