"""Tensors on disk: names by family, config rewriting and the shard writer."""
