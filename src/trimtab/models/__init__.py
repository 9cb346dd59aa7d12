"""Finds a model by name or path, and knows its family and where it came from."""
