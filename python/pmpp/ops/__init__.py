"""One file per op: its schema, checks and formula."""
