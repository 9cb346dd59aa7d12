"""Finds the fastest lossy setting of the engine within a budget, by measuring."""
