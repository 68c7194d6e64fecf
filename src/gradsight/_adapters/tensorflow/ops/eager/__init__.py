"""An eager step op by op.

`dry_run` takes the step (`step_calls`, `first_batch`) and has `undo` put everything back. Meanwhile
`op_log` notes each op, and `op_graph` names them. `replay` does the same for a pass of training,
after an incident. `outline_log` notes the first step's ops, in case no weight gets a gradient.
"""
