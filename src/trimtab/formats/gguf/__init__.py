"""GGUF's headers, tensor types and presets. Only `convert` and `write` need torch."""
