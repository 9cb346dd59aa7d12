"""Lays quantized weights out as ggml's blocks. The `gguf` package's decoders are the specification."""

from functools import cache

import gguf
import torch

from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise.products import transposed
from trimtab.quantize.block_types import BLOCK_TYPES, QuantizedBlocks
from trimtab.quantize.grids import codebook


def pack(quantized: QuantizedBlocks, type: str) -> torch.Tensor:
    """Return the bytes of each row, [matrices, rows, bytes]."""
    matrices, blocks, rows = quantized.block_scale.shape

    def integers(tensor: torch.Tensor) -> torch.Tensor:
        return transposed(tensor).view(matrices * rows * blocks, -1).int()

    def half_bytes(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mT.flatten().half().view(torch.uint8).view(-1, 2)

    # These have ggml's names for the fields of a block.
    q = integers(quantized.values)
    scales = integers(quantized.sub_scales)
    mins = integers(quantized.sub_mins)
    d = half_bytes(quantized.block_scale * BLOCK_TYPES[type].stored_times)
    m = half_bytes(quantized.block_min)
    dmin = half_bytes(-quantized.block_min)
    match type:
        case "Q2_0":
            fields = [d, _bits(q + 1, 2)]
        case "Q4_0":
            fields = [d, _bits(q + 8, 4, 16)]
        case "Q4_1":
            fields = [d, m, _bits(q, 4, 16)]
        case "Q5_0":
            fields = [d, _bits(q + 16 >> 4, 1), _bits(q + 16, 4, 16)]
        case "Q5_1":
            fields = [d, m, _bits(q >> 4, 1), _bits(q, 4, 16)]
        case "Q8_0":
            fields = [d, q]
        case "Q2_K":
            fields = [scales | mins << 4, _bits(q, 2, 32), d, dmin]
        case "Q3_K":
            fields = [
                _bits(q + 4 >> 2, 1, 32),
                _bits(q + 4, 2, 32),
                _bits(scales + 32, 4, 8),
                _bits(scales + 32 >> 4, 2, 4),
                d,
            ]
        case "Q4_K":
            fields = [d, dmin, *_six_bit_pairs(scales, mins), _bits(q, 4, 32)]
        case "Q5_K":
            fields = [d, dmin, *_six_bit_pairs(scales, mins), _bits(q >> 4, 1, 32), _bits(q, 4, 32)]
        case "Q6_K":
            fields = [_bits(q + 32, 4, 64), _bits(q + 32 >> 4, 2, 32), scales, d]
        case "IQ4_NL":
            fields = [d, _bits(_table_places(q), 4, 16)]
        case "IQ4_XS":
            fields = [d, _bits(scales + 32 >> 4, 2), _bits(scales + 32, 4), _bits(_table_places(q), 4, 16)]
        case _:
            words = integers(_word_numbers(quantized.values, type))
            fields = [d, *_lattice_fields(q, words, scales >> 1, type)]
    return torch.cat([field.to(torch.uint8) for field in fields], 1).view(matrices, rows, -1)


def _lattice_fields(q: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, type: str) -> list[torch.Tensor]:
    signs = _bits((q < 0).int(), 1)  # a byte of signs for each 8 weights
    if type == "IQ2_XS":
        return [_bytes(words | (signs & 127) << 9, 2), _bits(scales, 4)]
    if type == "IQ2_S":
        return [words, signs, _bits(words >> 8, 2), _bits(scales, 4)]
    if type == "IQ3_S":
        return [words, _bits(words >> 8, 1), signs, _bits(scales, 4)]
    # For each 32 weights, 32 bits hold four times seven signs and then the scale.
    sevens = (signs & 127).view(len(q), 8, 4).long() << 7 * torch.arange(4, device=q.device)
    tails = _bytes(sevens.sum(2) | scales.long() << 28, 4)
    if type == "IQ3_XXS":
        return [words, tails]
    return [torch.cat([words.view(-1, 8, 4), tails.view(-1, 8, 4)], 2).flatten(1)]


def _bits(numbers: torch.Tensor, bits: int, stride: int = 1) -> torch.Tensor:
    """Pack each number's low `bits`. Those that share a byte lie `stride` apart, the first in its lowest bits."""
    sharing = (numbers & (1 << bits) - 1).view(len(numbers), -1, 8 // bits, stride)
    shifts = torch.arange(0, 8, bits, device=numbers.device, dtype=torch.int32)[:, None]
    return (sharing << shifts).sum(2, dtype=torch.int32).flatten(1)


def _bytes(numbers: torch.Tensor, count: int) -> torch.Tensor:
    """Split each number into `count` bytes, the lowest first."""
    return (numbers[..., None] >> torch.arange(0, 8 * count, 8, device=numbers.device) & 255).flatten(1)


def _six_bit_pairs(scales: torch.Tensor, mins: torch.Tensor) -> list[torch.Tensor]:
    """Pack eight of each into 12 bytes. The last four are split, with their top bits above the first four."""
    scales_first, scales_last = scales.chunk(2, 1)
    mins_first, mins_last = mins.chunk(2, 1)
    return [
        scales_first | scales_last >> 4 << 6,
        mins_first | mins_last >> 4 << 6,
        scales_last & 15 | (mins_last & 15) << 4,
    ]


def _table_places(values: torch.Tensor) -> torch.Tensor:
    table = upload(torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.int32), values.device)
    return torch.bucketize(values.contiguous(), table, out_int32=True)


def _word_numbers(values: torch.Tensor, type: str) -> torch.Tensor:
    """Find each run of magnitudes in the codebook, for `values` that are [matrices, inputs, rows]."""
    spacing, powers, numbers = _word_table(type, values.device)
    digits = values.abs().div_(spacing).floor_().unflatten(1, (-1, len(powers)))
    keys = digits.mul_(powers[:, None]).sum(2).int()
    return numbers.index_select(0, keys.flatten()).view(keys.shape)


@cache
def _word_table(type: str, device: torch.device) -> tuple[int, torch.Tensor, torch.Tensor]:
    """Read a codeword as a number, whose digits are its magnitudes over their least spacing.

    Return that spacing, the digits' powers, and each such number's place in the codebook.
    """
    words = codebook(type, torch.device("cpu")).long()
    spacing = int(words.unique().diff().min())
    digits = words // spacing
    powers = (digits.max() + 1) ** torch.arange(words.shape[1])
    keys = digits @ powers
    numbers = torch.zeros(int(keys.max()) + 1, dtype=torch.int32)
    numbers[keys] = torch.arange(len(words), dtype=torch.int32)
    return spacing, upload(powers.float(), device), upload(numbers, device)
