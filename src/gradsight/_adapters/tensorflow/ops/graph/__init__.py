"""A session's step op by op.

`dry_run` takes the step in a private session (`saved`). `capture` fetches each op of a `listing`,
and `insides` reads loops from `dumps`. `paths` answers `why_none` and `gradients` without running
any.
"""
