"""Reads a static graph: what it trains, and where it already computes each gradient.

From the bottom up: `wiring`, `variables`, `backward`, `gradients`, `objectives`, `train_ops`.
`compat` has TensorFlow's private names.
"""
