"""Where checkpoints come from, and strict loading of their tensors."""
