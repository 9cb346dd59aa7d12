"""Runs transformers' own decoder layers one at a time over all rows."""
