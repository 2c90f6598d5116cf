"""The registry, and one folder per model family."""
