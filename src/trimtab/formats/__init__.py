"""The file formats of models: GGUF, and Hugging Face's safetensors checkpoints."""
