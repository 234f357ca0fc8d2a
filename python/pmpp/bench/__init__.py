"""The benchmark behind `python -m pmpp bench`."""
