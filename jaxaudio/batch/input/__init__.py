"""From a manifest to checked rows. Nothing here imports JAX, so a helper process starts quickly."""
