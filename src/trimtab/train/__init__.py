"""Gradient training of a model that is loaded whole."""
