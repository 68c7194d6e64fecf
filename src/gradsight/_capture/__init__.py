"""What every adapter needs in order to report training, written once. It knows no framework.

Read in this order:

1. `events`: what an adapter says, of layer calls, backward passes and updates.
2. `assembler`: makes steps of those events, for one observer.
   `step_counter` numbers them, and `labels` measures their targets.
   `provenance` tells which passes an update applied, where an adapter cannot.
3. `names`: gives a model's layers and weights the names that events go by.
4. `hook_set` and `patches`: keep a framework's hooks in place while anyone listens.
5. `op_log` and `op_graph`: a step op by op, for a framework that runs eagerly.
6. `rerun`: a forward pass, noted so that an incident can replay it.
"""
