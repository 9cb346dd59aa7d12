"""Finds the fastest lossy config of the engine within a budget, by measuring."""
