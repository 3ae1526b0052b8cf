"""Elementwise operations and norms on hundreds of tensors, in a few launches of Triton kernels.

Inductor gives each leaf its own kernels. Here a kernel reads its work from a table of addresses,
so one launch serves every leaf, and each distinct computation is compiled once.
"""
