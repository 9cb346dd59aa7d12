"""Maps a checkpoint to a GGUF's keys and tensors, and back."""
