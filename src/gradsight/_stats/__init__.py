"""Exact statistics of a tensor, and the pooling of them over batches and processes.

Read `summary`, then its parts: `moments`, `histogram`, `neurons` and `profile`. `scans` is the fast
way to the same numbers for a whole step. `kernels` computes them on the host, and `tallies` from
what a device has reduced.
"""
