"""Where two steps or two runs part.

`result` is the answer. `snapshots` pairs two steps' tensors and judges them element by element, and
`runs` does the same from the statistics and fingerprints of two records. Both use `precision`,
`settings` and `wording`.

The two sides are `a` and `b`. Of a pair, `own` is a's half and `other` is b's. The "order of cause"
is that of a step: data, weights, forward pass, loss, backward pass, updates.
"""
