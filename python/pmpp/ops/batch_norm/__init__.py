"""The private op behind batch norm with running statistics, in the invariance mode."""
