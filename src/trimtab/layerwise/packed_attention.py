"""Attention over rows that are packed into one sequence, in which a shared prefix stands once.

It is registered with transformers as an attention implementation. The family's own attention and its own rule for masks
run on a block of queries at a time, each against its own row's tokens. So no mask or score is ever [length, length].
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as recomputed
from transformers import AttentionInterface, AttentionMaskInterface

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.transfers import upload

NAME = "trimtab_packed"
BLOCK_QUERIES = {"cpu": 256, "cuda": 1024}
MOST_KEPT_KEYS = 2048  # a block with more is computed again on the way back


class QueryBlock(NamedTuple):
    queries: slice
    keys: torch.Tensor  # [keys], the tokens of the queries' rows, up to the last query
    rows: torch.Tensor  # [queries], the first row that has each, numbered within the block
    in_row: torch.Tensor  # [rows, keys], which keys each of those rows has


class Packing(NamedTuple):
    positions: torch.Tensor  # [tokens], each one's position in its rows
    blocks: list[QueryBlock]


@dataclass(frozen=True)
class PackedMask:
    """What a layer is given in place of a mask."""

    allows: Callable[..., torch.Tensor]  # transformers' rule over positions: causal, and perhaps within a window
    packing: Packing | None = None
    implementation: str = "eager"  # the one that the family runs by itself

    def __getitem__(self, _: object) -> "PackedMask":
        return self  # Gemma 4 slices its masks to the queries that are wanted, which here are all


def can_pack(checkpoint: Checkpoint) -> bool:
    """Say whether tokens mix only by attention, and depend on nothing but their own row's earlier tokens."""
    has_convolution = any(isinstance(module, nn.Conv1d) for module in checkpoint.layers.modules())
    rotation = str(getattr(checkpoint.config, "rope_parameters", ""))
    rotates_by_length = "longrope" in rotation or "dynamic" in rotation
    return checkpoint.family.packs_rows and not (has_convolution or rotates_by_length)


def pack(places: Sequence[torch.Tensor], device: torch.device) -> Packing:
    """`places` has each row's tokens, by their places in the sequence, as `lay_out` numbers them."""
    size = max(int(row[-1]) for row in places) + 1
    positions = torch.empty(size, dtype=torch.long)
    owners = torch.empty(size, dtype=torch.long)
    for number, row in reversed(list(enumerate(places))):
        positions[row] = torch.arange(len(row))
        owners[row] = number

    blocks = []
    for queries in _query_spans(sorted(int(row[-1]) + 1 for row in places), BLOCK_QUERIES[device.type]):
        numbers, rows = owners[queries].unique(return_inverse=True)
        in_row = torch.zeros(len(numbers), queries.stop, dtype=torch.bool)
        for mask, number in zip(in_row, numbers.tolist(), strict=True):
            mask[places[number][places[number] < queries.stop]] = True
        keys = in_row.any(0).nonzero()[:, 0]
        blocks.append(QueryBlock(queries, upload(keys, device), upload(rows, device), upload(in_row[:, keys], device)))
    return Packing(upload(positions, device), blocks)


def _query_spans(row_ends: Sequence[int], most: int) -> Iterator[slice]:
    """End each span with a row if it can, since the next would otherwise need that row's keys too."""
    start = 0
    while start < row_ends[-1]:
        near_ends = (end for end in row_ends if start + most // 4 < end <= start + most)
        stop = max(near_ends, default=min(start + most, row_ends[-1]))
        yield slice(start, stop)
        start = stop


def with_packed_attention(config: Any) -> Any:
    packed = copy.copy(config)
    packed._attn_implementation_internal = NAME  # the public setter would also change the configs inside it
    return packed


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: PackedMask,
    **more: Any,
) -> tuple[torch.Tensor, None]:
    """Take [1, heads, tokens, head size] three times, and return [1, tokens, heads, head size]."""
    allows = attention_mask.allows
    packing = attention_mask.packing
    assert packing is not None
    eager = sys.modules[type(module).__module__].eager_attention_forward
    own_attention = AttentionInterface().get_interface(attention_mask.implementation, eager)

    def attend_block(block: QueryBlock, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query_positions = packing.positions[block.queries, None]
        visible = block.in_row[block.rows] & allows(0, 0, query_positions, packing.positions[None, block.keys])
        mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, torch.finfo(query.dtype).min)
        keys = key.index_select(2, block.keys)
        values = value.index_select(2, block.keys)
        return own_attention(module, query[:, :, block.queries], keys, values, mask[None, None], **more)[0]

    outputs = []
    for block in packing.blocks:
        if torch.is_grad_enabled() and len(block.keys) > MOST_KEPT_KEYS:
            outputs.append(recomputed(attend_block, block, query, key, value, use_reentrant=False))
        else:
            outputs.append(attend_block(block, query, key, value))
    return torch.cat(outputs, 1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, lambda mask_function, **_: PackedMask(mask_function))
