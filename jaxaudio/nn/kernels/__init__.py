"""Pallas Mosaic GPU kernels for the decode step of a batch.

They are reached through `Transformer`, and tested against its plain XLA path.
"""
