"""Rounds weights to GGUF's block types, with GPTQ where there is calibration data, and writes the file."""
