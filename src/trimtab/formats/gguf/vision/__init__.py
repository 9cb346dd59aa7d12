"""llama.cpp's mmproj: a second GGUF, which holds a model's vision tower and its projector."""
