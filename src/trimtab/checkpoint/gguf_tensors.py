"""Says which of a checkpoint's weights make each GGUF tensor, and how their values change on the way."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from trimtab.checkpoint.gguf_metadata import head_size, query_gain, refusal
from trimtab.checkpoint.layer import Layer
from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.weight import Weight
from trimtab.models.families import Architecture

NAMES = {
    **{"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
    **{"self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"},
    **{"mlp.gate": "ffn_gate_inp", "block_sparse_moe.router": "ffn_gate_inp"},
}
ATTENTION = {role: path for path, role in NAMES.items() if path.startswith("self_attn") and path.endswith("_proj")}
GEMMA_NAMES = NAMES | {
    **{"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm"},
    "post_feedforward_layernorm": "post_ffw_norm",
}


class Piece(NamedTuple):
    """A GGUF tensor, or one expert's part of it."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    role: str  # its name inside a layer: "attn_q"
    weight: Weight
    rows: slice = slice(None)
    expert: int = 0


def matrix_name(layer: int, role: str, routed: bool) -> str:
    return f"blk.{layer}.{role}{'_exps' if routed and role.startswith('ffn') else ''}.weight"


class Converter(NamedTuple):
    checkpoint: Checkpoint
    architecture: Architecture

    def pieces(self, index: int, layer: Layer) -> Iterator[Piece]:
        names = GEMMA_NAMES if self.architecture.gemma else NAMES
        for name, weight in layer.weights.items():
            module, _, kind = name.rpartition(".")
            if not (role := names.get(module)):
                continue  # what transformers does not load either, such as stored rotary frequencies or KV scales
            if kind == "bias" and role not in self.architecture.biases:
                raise refusal(self.checkpoint, f"a bias in {module}")
            if kind in ("weight", "bias"):
                yield Piece(f"blk.{index}.{role}.{kind}", weight.shape, role, weight)
        for number, expert in enumerate(layer.experts):
            count, (hidden, width) = len(layer.experts), expert.down.shape
            for role, weight, rows, shape in (
                ("ffn_gate", expert.ups[0], slice(width), (width, hidden)),
                ("ffn_up", expert.ups[-1], slice(-width, None), (width, hidden)),
                ("ffn_down", expert.down, slice(None), (hidden, width)),
            ):
                yield Piece(f"blk.{index}.{role}_exps.weight", (count, *shape), role, weight, rows, number)

    def values(self, piece: Piece, device: torch.device) -> torch.Tensor:
        values, config = piece.weight.decode(torch.float32, device)[piece.rows], self.checkpoint.config
        if self.architecture.gemma and piece.role.endswith("norm"):
            return (values + 1) * (query_gain(config) if piece.role == "attn_q_norm" else 1)
        return self.arranged(piece.name, values)

    def arranged(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Return a tensor's rows, as floats or as bytes, in GGUF's order."""
        if self.architecture.rotates_halves or not (".attn_q." in name or ".attn_k." in name):
            return rows
        return rows.unflatten(0, (-1, 2, head_size(self.checkpoint.config) // 2)).transpose(1, 2).flatten(0, 2)
