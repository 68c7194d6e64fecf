"""A TensorFlow step op by op. `roles` and `probe` say what an op does.

`eager` and `graph` capture the ops, and `float64` runs them again.
"""
