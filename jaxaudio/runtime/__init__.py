"""Ladders, compiled programs, the slot scheduler and the memory plan."""
