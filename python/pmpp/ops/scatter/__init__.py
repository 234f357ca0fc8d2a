"""The private op behind `scatter_add` in the invariance mode."""
