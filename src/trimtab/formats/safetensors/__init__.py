"""Reads and writes Hugging Face checkpoints, quantized ones too."""
