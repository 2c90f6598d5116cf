"""Whole Qwen3 layers over long rows, on the matrix units of Hopper cards."""
