"""The interactive debugger: a prompt over a snapshot of the running step.

After `api`, read `stopper`, which chooses each `stop`, or `stored`, which makes one of an incident.
Then read `prompt`, its `heading` and `commands`. `values` looks tensors up, and `filters` tests
them. The other modules each hold a family of commands.
"""
