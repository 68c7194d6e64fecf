"""Reads PyTorch's tensors. Begin with `values`.

A tensor on an accelerator (`device`) is reduced there, and the results come back in one copy
(`transfer`). `fused` does that with `triton_kernels`, after a `tiling`, and `reduction` with plain
ops. `sharding` finds this rank's part of a distributed tensor.

`norms` takes the gradients' norms at every step, and `attention` samples attention's logits.
"""
