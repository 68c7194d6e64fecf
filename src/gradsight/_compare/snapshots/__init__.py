"""Two steps, element by element.

Each is read as a `Side`. A `Pairing` has their `weights` and `activations`, found by `matching`
values in any of the `layouts`. `judge` walks the pairs in the order of cause, with `allowances` for
rounding. `telling` and `symptoms` say what kind of difference it found. `functions` has the
activation functions, for a layer that includes one where its partner does not.
"""
