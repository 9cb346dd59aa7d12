"""Writes a decider as a bundle of LiteRT graphs, with a precision chosen for each matrix."""
