"""Carries the keys and values that Gemma 4's last layers borrow from earlier ones, as part of each token's state.

They then spill, resume and take gradients as the residual stream does, and drift with quantization as they will in use.
"""

from collections.abc import MutableMapping
from typing import Any

import torch

Shared = MutableMapping[str, tuple[torch.Tensor, ...]]  # by kind of layer, each [rows, KV heads, length, head size]


class SharedKV:
    def __init__(self, config: Any) -> None:
        by_kind = {kind: config.per_layer_config[kind] for kind in sorted(set(config.layer_types))}
        self._shapes = {kind: (2, shared.num_key_value_heads, shared.head_dim) for kind, shared in by_kind.items()}
        self._widths = [config.hidden_size, *(2 * heads * size for _, heads, size in self._shapes.values())]
        self.width = sum(self._widths)

    def unpack(self, states: torch.Tensor, shared: Shared) -> torch.Tensor:
        """Put the keys and values of [rows, length, width] where transformers' layer looks, and return the stream."""
        stream, *parts = states.split(self._widths, -1)
        for (kind, shape), part in zip(self._shapes.items(), parts, strict=True):
            shared[kind] = part.unflatten(-1, shape).permute(2, 0, 3, 1, 4).unbind()
        return stream

    def pack(self, stream: torch.Tensor, shared: Shared) -> torch.Tensor:
        parts = (torch.stack(shared[kind]).permute(1, 3, 0, 2, 4).flatten(2) for kind in self._shapes)
        return torch.cat([stream, *parts], -1)
