"""Exact statistics of a tensor, and the pooling of them over batches and processes.

Read `summary`, then its parts: `moments`, `histogram`, `neurons` and `profile`. `kernels` computes
them on the host, and `tallies` from what a device has reduced.
"""
