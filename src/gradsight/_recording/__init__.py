"""The observers: `recorder` writes a run, and `collector` keeps whole steps in memory.

For a recorder, `schedule` says which steps and `selection` which tensors. A `draft` reduces those
to records, which go to the `sinks` in a `folder`, and to `trackers`. The recorder also keeps
`incidents`, and finds the step for `resuming`. A collector stays within its `allowance`, and
`check_collector` within a check's budget.
"""
