"""Finds a model by name or path, and reads its config and tensor headers."""
