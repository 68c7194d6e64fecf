"""Turns what a PyTorch loop does into events.

1. `forward`, `backward` and `updates` are the hooks. They broadcast to each `listener`.
2. `calls` reduces each module's output as it is made, and hooks the gradient that will reach it.
3. `grad_accumulation` follows the `passes` that reach each parameter, and `attribution` decides
   which of them an update `applied`. A `step` makes the event of that.
4. `manual_updates` notices a step that no optimizer took.
5. `forward_log` notes how to take each pass again, and `examining` offers that before the update.

`names`, `layers` and `targets` say what a module, a weight or a loss is. `scaling` finds the loss
scale, `resuming` the step's number, and `causes` why something was out of sight.
"""
