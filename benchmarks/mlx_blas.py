"""Import this before MLX, whose own BLAS on Linux is 40 times slower than the OpenBLAS that $OPENBLAS names.

LD_PRELOAD would reach torch too, and crash it.
"""

import ctypes
import os

import torch  # noqa: F401 (it must find its own BLAS first)

if os.environ.get("OPENBLAS"):
    ctypes.CDLL(os.environ["OPENBLAS"], ctypes.RTLD_GLOBAL)
