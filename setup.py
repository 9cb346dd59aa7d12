"""Builds the engine's and the quantizer's C cores. Everything else is in pyproject.toml."""

from setuptools import setup

setup(cffi_modules=["src/trimtab/engine/core/build.py:ffi", "src/trimtab/quantize/core/build.py:ffi"])
