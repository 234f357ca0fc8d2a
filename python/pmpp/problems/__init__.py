"""Checked calls reduced to plain numbers, which both GPU back ends plan from."""
