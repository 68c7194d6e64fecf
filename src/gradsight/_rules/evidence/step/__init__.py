"""One training step, op by op.

Begin with `case`, which a rule is given. `routes`, `dataflow`, `breaks`, `loss_terms` and
`pairings` read its ops, and `inside` those in its loops and branches. `halves`, `differences` and
`narrowing` make experiments on the step in float64.
"""
