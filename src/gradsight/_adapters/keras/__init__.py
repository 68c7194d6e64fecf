"""Keras 3 and tf_keras, on any backend.

These modules serve every backend. Read `calls`, which turns layers' calls into events, and
`listener`, which does so for an optimizer's updates. `names` and `layers` say what a
layer or a weight is, and `measures` what is measured of particular layers. `compat` and
`optimizers` have the private names, and `framework` the wording of fixes.

`backends` is the adapter for `fit` on JAX and on torch. On TensorFlow, `fit` is one more tape loop.
"""
