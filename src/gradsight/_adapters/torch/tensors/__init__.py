"""Reads PyTorch's tensors. Begin with `values`.

A tensor on an accelerator (`device`) is reduced there (`reduction`), and the results come back in
one copy (`transfer`). `sharding` finds this rank's part of a distributed one.
"""
