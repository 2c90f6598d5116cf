"""Whether a model's numbers are right on the user's own weights and device, and what narrower storage costs."""
