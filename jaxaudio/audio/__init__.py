"""Reading, checking and encoding sound."""
