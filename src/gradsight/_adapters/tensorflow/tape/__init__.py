"""Turns what a `tf.GradientTape` loop does into events, and so Keras's `fit` too.

1. `adapter`, `install` and `hook_set` put the hooks in place. `fit` adds those that Keras needs.
2. `forward` and `losses` note each layer's output. `backward` adds those as sources to the step's
   own gradient call, and `updates` reads the weights around the update.
3. What they find is sent as `step_outputs`, out of any `tf.function` (`functions`).
4. Each `listener` pairs backward passes with updates (`grad_accumulation`, `clipping`, `samples`,
   `manual_updates`), and makes the events (`names`, `activations`, `left_out`).
5. For incidents, `norms` measures each gradient, `forward_log` notes how to take its pass again,
   and `examining` keeps that until after the update.

`compat` has TensorFlow's private names.
"""
