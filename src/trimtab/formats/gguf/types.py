"""GGUF's tensor types, and their sizes."""

import functools
from typing import Literal, NamedTuple

Quant = Literal["f16", "q8_0", "q4_0"]  # what a checkpoint can be run as, through its cached export
DEFAULT_QUANT: Quant = "q8_0"
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


class BlockSize(NamedTuple):
    """A ggml type, which stores each run of `weights` weights in `size` bytes."""

    type: str
    number: int
    weights: int
    size: int


# The types that the engine has kernels for. Importing `gguf`, which knows the rest, would delay the first token.
NATIVE = {
    block.type: block
    for block in (
        *(BlockSize("F32", 0, 1, 4), BlockSize("F16", 1, 1, 2), BlockSize("BF16", 30, 1, 2)),
        *(BlockSize("Q4_0", 2, 32, 18), BlockSize("Q5_0", 6, 32, 22), BlockSize("Q8_0", 8, 32, 34)),
        *(BlockSize("Q4_1", 3, 32, 20), BlockSize("Q5_1", 7, 32, 24)),
        *(BlockSize("Q2_K", 10, 256, 84), BlockSize("Q3_K", 11, 256, 110), BlockSize("Q4_K", 12, 256, 144)),
        *(BlockSize("Q5_K", 13, 256, 176), BlockSize("Q6_K", 14, 256, 210)),
        *(BlockSize("IQ2_XXS", 16, 256, 66), BlockSize("IQ2_XS", 17, 256, 74), BlockSize("IQ2_S", 22, 256, 82)),
        *(BlockSize("IQ3_XXS", 18, 256, 98), BlockSize("IQ3_S", 21, 256, 110)),
        *(BlockSize("IQ4_NL", 20, 32, 18), BlockSize("IQ4_XS", 23, 256, 136), BlockSize("MXFP4", 39, 32, 17)),
    )
}
# These are newer than the `gguf` package.
Q2_0 = BlockSize("Q2_0", 42, 64, 18)
F8_E4M3 = BlockSize("F8_E4M3", 43, 1, 1)


@functools.cache
def block_of(name_or_number: str | int) -> BlockSize:
    for block in (*NATIVE.values(), Q2_0, F8_E4M3):
        if name_or_number in (block.type, block.number):
            return block
    from gguf import GGML_QUANT_SIZES

    for known, sizes in GGML_QUANT_SIZES.items():
        if name_or_number in (known.name, known.value):
            return BlockSize(known.name, known.value, *sizes)
    raise ValueError(f"it has a tensor of the unknown type {name_or_number}")


def stored_bytes(type: str, weights: int) -> int:
    block = block_of(type)
    return weights // block.weights * block.size
