"""Runs a GGUF on the CPU, without torch: token ids in, logits and final states out."""
