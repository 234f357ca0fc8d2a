"""The private op behind the invariance mode's convolutions."""
