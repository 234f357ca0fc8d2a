"""Autotuning of the Triton back end: the search for faster configs, and the tables of them."""
