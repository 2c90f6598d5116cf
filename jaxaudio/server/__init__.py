"""The HTTP server: its routes, the model pool and the page."""
