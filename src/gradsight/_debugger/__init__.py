"""The interactive debugger: a prompt over a snapshot of the running step.

After `api`, read `stopper`, which chooses each `stop`, then `prompt` and `commands`. The other
modules each hold a family of commands.
"""
