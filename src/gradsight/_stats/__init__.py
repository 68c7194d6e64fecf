"""Exact statistics of a tensor, and the pooling of them over batches and processes.

Read `summary`, then its parts: `moments`, `histogram`, `neurons` and `profile`. `scans` is the fast
way to the same numbers for a whole step. `kernels` computes them on the host, by way of
`compiling`, and `tallies` from what a device has reduced. `cosines` compares two tensors' samples,
`reach` reads a profile, and `attention` measures attention logits.
"""
