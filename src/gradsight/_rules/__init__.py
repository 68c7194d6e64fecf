"""The rules of `check`, which judges one step op by op, and of `diagnose`, which judges a run.

Read `registry`, then any file of `codes`: each is one rule, in both its forms. `evidence` has what
the rules share, and `judge_step` and `judge_run` apply them.
"""
