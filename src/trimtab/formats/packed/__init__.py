"""Folders of quantized safetensors: compressed-tensors, for vLLM, and MLX."""
