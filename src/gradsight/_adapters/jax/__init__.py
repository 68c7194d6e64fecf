"""JAX, with Flax and optax. Nothing leaves a compiled step but its results, so we add results.

1. While a step is traced, `passes`, `layers` and `optimizers` leave `marks` in its jaxpr. A mark
   computes nothing, and goes through `jit`, `vmap`, `scan` and `remat` as any primitive does.
2. When a jaxpr with marks is to run, `programs` runs one in its place that also returns what was
   marked. `harvest` makes it: a light one with a few numbers, and one for recorded steps.
3. The `listener` makes steps of those results. The `journal` keeps what a replay needs.

The listener reads a pass with `backward`, tells optimizers apart with `identities`, and takes its
numbers from `scalars` and `device`. `adapter` and `float64` serve `snapshot` and `check`.
"""
