"""A whole decode step for up to four rows as one Mosaic GPU kernel. Apart, its parts would mostly wait to be launched.

`recorder.Chain` is the way in. Each of its uses has a plain XLA path, which it is tested against.
"""
