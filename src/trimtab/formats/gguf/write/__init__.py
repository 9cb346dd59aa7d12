"""Encodes tensors as ggml's blocks, and writes them into a GGUF."""
