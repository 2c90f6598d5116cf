"""The HTTP server: its routes, the load guard and the page."""
