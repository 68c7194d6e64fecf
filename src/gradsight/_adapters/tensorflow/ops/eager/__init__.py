"""An eager step op by op.

`dry_run` takes the step (`step_calls`) and has `undo` put everything back. Meanwhile `op_log` notes
each op, and `op_graph` names them.
"""
