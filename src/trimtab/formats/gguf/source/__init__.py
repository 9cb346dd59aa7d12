"""Reads a GGUF of 8 bits or more as a checkpoint, so that it can be pruned and quantized like one."""
