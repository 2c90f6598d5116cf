"""Pallas Mosaic GPU kernels for long sequences on Hopper's matrix units, and the parts that all such kernels share."""
