"""Whole Qwen3 layers over long rows. `layers` is the way in."""
