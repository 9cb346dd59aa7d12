"""Reads GGUF headers, names ggml's tensor types, and copies a GGUF with one more key."""
