"""Shows images to a language model through its original's vision tower, which is never pruned or quantized."""
