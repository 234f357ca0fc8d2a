"""The private ops behind recurrent layers in the invariance mode."""
