"""Instruments: comparisons with reference packs, benchmarks and studies of numerics."""
