"""Instruments: comparisons with reference packs, and benchmarks."""
