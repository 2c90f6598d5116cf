"""How fast a model runs, where its time goes, and how far that is from the device's limits."""
