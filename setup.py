"""Builds the engine's C core. Everything else is in pyproject.toml."""

from setuptools import setup

setup(cffi_modules=["src/trimtab/engine/core/build.py:ffi"])
