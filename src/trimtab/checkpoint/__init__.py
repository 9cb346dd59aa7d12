"""Tensors on disk: layouts by family, quantized formats, config rewriting and the shard writer."""
