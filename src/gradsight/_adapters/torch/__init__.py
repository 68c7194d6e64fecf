"""The adapter for PyTorch.

Read `adapter`, then `record`, which is all that `watch` needs. `tensors` reads values on any
device, `rnn` follows recurrent modules through time, `ops` takes a step op by op and undoes it, and
`restrict` trains part of a parameter. `compat` has every private name and version probe, and
`framework` the wording of fixes.
"""
