"""Reads and writes safetensors checkpoints, quantized ones too, and maps them to GGUF's tensors and keys."""
