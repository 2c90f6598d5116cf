"""Pallas kernels for the decode step on NVIDIA GPUs, where a step's cost is mostly its number of launches.

They are reached through `Transformer` and `modulated_mlp`, which have the plain XLA paths that they are tested against.
"""
