"""Exact statistics of a tensor, and the pooling of them over batches and processes."""
