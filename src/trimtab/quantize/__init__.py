"""Measures each matrix's sensitivity, chooses its type, and quantizes it with GPTQ."""
