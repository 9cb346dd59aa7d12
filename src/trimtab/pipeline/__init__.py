"""The main path, from a model and data to a published model. `run.py` lists the steps."""
