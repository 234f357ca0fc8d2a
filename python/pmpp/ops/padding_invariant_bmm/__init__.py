"""A batched product in which zeros before a row of `a`, as left padding makes, change no bit."""
