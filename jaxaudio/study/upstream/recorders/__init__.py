"""Scripts that run in upstream's environment: Python 3.10 or later, with PyTorch and NumPy but no jaxaudio or JAX.

`record_<family>.py` is run by its path, so it imports its neighbour as `pack_writer`.
"""
