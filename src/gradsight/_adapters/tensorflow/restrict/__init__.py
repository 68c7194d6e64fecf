"""`restrict` for TensorFlow. Read `block`, the chosen elements, first.

`keras_optimizer` runs on `views` of a block, and `v1_optimizer` on copies of it and of `own_state`.
"""
