"""Gradient training of a model that is loaded whole: LoRA, and the distillation of a GGUF's scales."""
