"""The adapter for Keras's `fit` and `train_on_batch` on JAX and on torch.

After `adapter`, read `fit`, which puts a dispatcher in the model's `train_function`. That takes
each step in the way of its backend (`on_jax`, `on_torch`). A `capture` takes notes of its
backward passes and updates, and of its layers' calls (`forward`). Each `listener` makes events of
them. `examining` takes a step again after an incident, `refusals` stops what these backends cannot
do, and `compat` has the private names.
"""
