"""Structured pruning of layers, experts and neurons, with least-squares repair. Start at `pruner.py`."""
