"""Observe, plan, cut and repair."""
