"""Turns a GGUF's blocks into floats, without torch."""

import gguf
import numpy as np
from numpy.typing import NDArray

from trimtab.formats.gguf.types import Q2_0


def dequantize(rows: NDArray[np.uint8], type: str) -> NDArray[np.float32]:
    """Return the values of `rows`, [..., bytes]. It raises `NotImplementedError` for a type that nothing decodes."""
    if type != Q2_0.type:
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[type])
    blocks = rows.reshape(-1, Q2_0.size)
    scales = blocks[:, :2].view(np.float16).astype(np.float32)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    values = codes.reshape(len(blocks), -1).astype(np.float32) - 1
    return (scales * values).reshape(*rows.shape[:-1], -1)
