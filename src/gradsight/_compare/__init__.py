"""Where two steps or two runs part.

`result` is the answer. `snapshots` pairs two steps' tensors and judges them element by element, and
`runs` does the same from the statistics and fingerprints of two records.
"""
