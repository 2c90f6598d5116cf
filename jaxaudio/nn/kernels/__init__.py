"""Pallas Mosaic GPU kernels for the decode step, whose cost at batch 1 is mostly that of starting and ending launches.

They are reached through `Transformer` and `modulated_mlps`, and tested against their plain XLA paths.
"""
