"""From a request to a song: `stages.py` has the recipe, and the other files its parts."""
