"""The long checks, run as `python tests/trust COMMAND`. docs/testing.md says what each proves."""
