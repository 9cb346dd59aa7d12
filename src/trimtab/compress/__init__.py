"""Joins pruning and quantization: one budget for both, and one pass over the layers."""
