"""A PyTorch step op by op.

`dry_run` takes a step and has `undo` put everything back. Meanwhile `op_log` notes each op (`aten`,
`roles`), each version of each tensor (`versions`) and each gradient (`edges`). `op_graph` names
them, and `float64` runs them again.

`replay` takes a pass of real training again in the same way, in `isolation` from the program.
"""
