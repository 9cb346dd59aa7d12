"""Chooses each tensor's GGUF type, rounds to it, and writes the file. `calibrated.py` joins the steps."""
