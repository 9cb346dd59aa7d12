"""What the codes of the interleaved types stand for. core/interleaved.h describes those types' panels."""

import functools
from typing import Any

import numpy as np

from trimtab.engine.core import ffi

# By nibble, where bit 2 is another weight's and bit 3 is Q3_K's third.
EVEN = {"Q2_K": [0, 1, 2, 3] * 4, "Q3_K": [-4, -3, -2, -1] * 2 + [0, 1, 2, 3] * 2}
E2M1 = [0, 1, 2, 3, 4, 6, 8, 12]  # MXFP4's magnitudes, doubled
LISTED = EVEN | {"MXFP4": E2M1 + [-value for value in E2M1]}
LATTICES = {"IQ2_XXS": 8, "IQ2_XS": 8, "IQ2_S": 8, "IQ3_XXS": 4, "IQ3_S": 4}  # and the weights in a codeword
INTERLEAVED = {*LISTED, *LATTICES, "IQ4_NL", "IQ4_XS"}
COMPACT = {"Q4_K", "Q5_K", "Q6_K"}  # planar types that can be interleaved too. They need no codebook
PLACES = (0, 8, 4, 12, 2, 10, 6, 14)  # the bit of a codeword at which each weight's code starts


@functools.cache
def codebook(type: str) -> Any:
    """Return the core's `Codebook` for a type, or NULL if it needs none. It lives as long as the process."""
    if type not in INTERLEAVED:
        return ffi.NULL
    if type in LISTED:
        return ffi.new("Codebook *", {"values": LISTED[type]})
    from gguf import quants  # slow to import

    if type.startswith("IQ4"):
        return ffi.new("Codebook *", {"values": quants.IQ4_NL.kvalues})
    lattice = getattr(quants, type)
    lattice.init_grid()
    codes = np.searchsorted(lattice.grid_map, lattice.grid.reshape(lattice.grid_shape))
    codewords = (codes << PLACES[: codes.shape[1]]).sum(1)
    magnitudes = np.array(lattice.grid_map if len(lattice.grid_map) == 8 else [*lattice.grid_map, 0] * 2)
    magnitudes //= np.gcd.reduce(magnitudes)  # the smaller they are, the more products fit 16 bits
    halves = [(codewords & 255).tolist(), (codewords >> 8).tolist()]
    return ffi.new("Codebook *", [codewords.tolist(), halves, [*magnitudes, *-magnitudes]])
