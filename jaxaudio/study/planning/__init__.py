"""Choosing ladders for a batch job, without weights and without compiling."""
