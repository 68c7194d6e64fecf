"""The public functions: each picks an adapter and calls the work below.

Read `watch` with its `attachments`, `outputs` and `termination`, then `runs`. `steps` takes one
step and undoes it, which `check_program` does for a whole script. `compare`, `gradients` and
`restrict` stand alone.
"""
