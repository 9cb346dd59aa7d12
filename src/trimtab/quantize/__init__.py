"""Writes a checkpoint in the formats that runtimes load."""
