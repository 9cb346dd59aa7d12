"""Sparse autoencoders: reading and training them, the cache of their features, probes, and the audit."""
