"""Autotuning of the Triton back end: the search for faster configs, and the tables of them."""

from pmpp.tuning.policy import setting, summary

__all__ = ["setting", "summary"]
