"""Reads GGUF headers, names ggml's tensor types, copies a GGUF with one more key, and checks its digest."""
