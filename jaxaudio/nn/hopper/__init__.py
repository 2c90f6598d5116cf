"""Pallas Mosaic GPU kernels for long sequences, on the matrix units of Hopper cards."""
