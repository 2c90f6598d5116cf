"""A toy speech model that hums one note for each byte of text. It shows all that a new family has to write.

Copy this folder to jaxaudio/models/toy, add "toy" to `FAMILIES` in jaxaudio/models/registry.py, and use `--model toy`.
"""
