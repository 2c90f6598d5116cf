"""The workers that make rows: on this machine's devices, or on a cluster."""
