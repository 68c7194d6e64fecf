"""Turns what a PyTorch loop does into events.

1. `forward`, `backward` and `updates` are the hooks, which `install` puts in place. They note what
   is `running` on each thread, and broadcast to each `listener`.
2. `calls` reduces each module's output as it is made, and hooks the gradient that will reach it.
   `functions` measures the attention and the routing inside a module.
3. `grad_accumulation` follows the `passes` that reach each parameter, and `attribution` decides
   which of them an update `applied`. A `step` makes the event of that.
4. `manual_updates` notices a step that no optimizer took.
5. `forward_log` notes how to take each pass again, with its `call_state`, and `examining` offers
   that before the update.
6. `inside_compiled` records the layers of a `compiled` call by running it again eagerly.

`names`, `layers`, `optimizers` and `targets` say what a module, a weight, an optimizer or a loss
is, and `autograd_graph` how they are connected. `scaling` finds the loss scale, `resuming` the
step's number, `validation` a trainer's validation loss, and `causes` why something was not seen.
"""
