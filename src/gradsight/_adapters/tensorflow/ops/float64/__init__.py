"""A step as a pure function in float64.

`step` builds a graph of it, `rewrite` changes its `nodes` (with `recipes`), and `engine` runs it.
"""
