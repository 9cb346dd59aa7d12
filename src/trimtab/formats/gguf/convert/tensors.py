"""Says which of a checkpoint's weights make each GGUF tensor, and how their values change on the way, and back."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trimtab.formats.gguf.convert.limits import head_size, refusal
from trimtab.formats.gguf.convert.metadata import mamba_groups, query_gain
from trimtab.formats.gguf.names import HASH_TABLE, is_matrix, split_name
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.mlp import Mlp
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.transfers import upload
from trimtab.formats.safetensors.weight import CPU, Weight
from trimtab.models.architectures import Architecture

# A module's role in GGUF, by the end of its path in the layer. The longest end that is listed counts.
ROLES = {
    # Attention, latent attention, and the norms around them.
    **{"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "qkv_proj": "attn_qkv"},
    **{"o_proj": "attn_output", "self_attn.out_proj": "attn_output"},
    **{"q_norm": "attn_q_norm", "q_layernorm": "attn_q_norm", "k_norm": "attn_k_norm", "k_layernorm": "attn_k_norm"},
    **{"q_a_proj": "attn_q_a", "q_a_layernorm": "attn_q_a_norm", "q_b_proj": "attn_q_b"},
    **{"kv_a_proj_with_mqa": "attn_kv_a_mqa", "kv_a_layernorm": "attn_kv_a_norm", "kv_b_proj": "attn_kv_b"},
    **dict.fromkeys(("input_layernorm", "operator_norm", "norm"), "attn_norm"),
    # The short convolution, the gated delta net and Mamba-2.
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"},
    **{"in_proj_qkvz": "attn_qkvz", "in_proj_ba": "ssm_ba"},
    **{"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "out_proj": "ssm_out"},
    **dict.fromkeys(("linear_attn.norm", "mamba.norm", "mixer.norm"), "ssm_norm"),
    # MLPs and routers.
    **dict.fromkeys(("post_attention_layernorm", "pre_feedforward_layernorm", "ffn_norm"), "ffn_norm"),
    **{"gate_proj": "ffn_gate", "w1": "ffn_gate", "input_linear": "ffn_gate_up"},
    **dict.fromkeys(("up_proj", "w3", "gate_up_proj"), "ffn_up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "ffn_down"),
    **dict.fromkeys(("gate", "router", "router.proj", "shared_expert_gate"), "ffn_gate_inp"),
    # Gemma's own.
    **{f"post_feedforward_layernorm{number}": f"post_ffw_norm{number}" for number in ("", "_1", "_2")},
    **{"pre_feedforward_layernorm_2": "pre_ffw_norm_2", "post_per_layer_input_norm": "post_norm"},
    **{"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj"},
}
# The parameters that are no module's weight or bias, likewise.
LONE = {
    **dict.fromkeys(("e_score_correction_bias", "expert_bias"), "exp_probs_b.bias"),
    **{"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias", "sinks": "attn_sinks.weight"},
    **{"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"},
    "layer_scalar": "layer_output_scale.weight",
    # DeepSeek V4's.
    **{
        f"{block}_hc.{part}": f"hc_{block}_{part}.weight"
        for block in ("attn", "ffn")
        for part in ("fn", "base", "scale")
    },
    "compressor.position_bias": "attn_compressor_ape.weight",
    "indexer.position_bias": "indexer_compressor_ape.weight",
    "tid2eid": f"{HASH_TABLE}.weight",
}
KEY_UP = "attn_k_b"  # latent attention multiplies the queries by it, so each head's part is stored transposed

Index = slice | torch.Tensor
ALL = slice(None)


class Piece(NamedTuple):
    """A GGUF tensor, or one expert's part of it: some rows of a weight, with its columns in some order."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    weight: Weight
    module: str = ""  # its path in the layer
    rows: Index = ALL
    columns: Index = ALL
    expert: int = 0

    @property
    def role(self) -> str:
        return split_name(self.name).role

    @property
    def keeps_inputs(self) -> bool:
        """Say whether the file's rows multiply what the weight's rows do, so that its Hessian holds for them."""
        return self.role != KEY_UP

    def take(self, values: torch.Tensor) -> torch.Tensor:
        """Return this piece of the weight's values as the file has it, [rows, the tensor's last axis]."""
        values = values[beside(self.rows, values)][..., beside(self.columns, values)]
        if not self.keeps_inputs:
            values = values.unflatten(0, (self.shape[0], -1)).mT
        return values.reshape(-1, self.shape[-1])

    def put(self, values: torch.Tensor, taken: torch.Tensor) -> None:
        """Undo `take`: write what it gave into the weight's values."""
        rows = beside(self.rows, values)
        columns = beside(self.columns, values)
        own = values[rows]
        own[..., columns] = (taken if self.keeps_inputs else taken.view(self.shape).mT).reshape(own.shape)
        values[rows] = own


@dataclass(frozen=True)
class Converter:
    checkpoint: Checkpoint
    architecture: Architecture

    def pieces(self, place: int, layer: Layer, like: int | None = None) -> Iterator[Piece]:
        """Yield a layer's tensors, as the file's layer `place`. A draft head's is `like` one of the model's."""
        yield from self._unrouted(place, layer, like)
        for number, expert in enumerate(layer.experts):
            yield from self._expert(place, expert, number, len(layer.experts))

    def matrices_beside_mlp(self, place: int, layer: Layer) -> dict[str, list[Piece]]:
        """Return, by module, the matrices outside the MLP and the routed experts. transformers' code runs those."""
        found = defaultdict(list)
        mlp = {weight.stem for mlp in layer.mlps[:1] for weight in mlp.weights}
        for piece in self._unrouted(place, layer):
            if is_matrix(piece.name, piece.shape) and piece.weight.stem not in mlp:
                found[piece.module].append(piece)
        return dict(found)

    def mlp_matrices(self, place: int, layer: Layer) -> tuple[dict[str, slice], str]:
        """Return the names of gate and up, each with its rows in the two stacked, and then the name of down."""
        mlp = layer.mlps[0]
        ending = "_exps.weight" if layer.experts else ".weight"
        is_one = not mlp.gated or (not layer.experts and self.role_of(layer.family.mlp_in[0]) == "ffn_up")
        ups = {"ffn_up": ALL} if is_one else _gate_and_up(mlp)
        return {f"blk.{place}.{role}{ending}": rows for role, rows in ups.items()}, f"blk.{place}.ffn_down{ending}"

    def values(self, piece: Piece, device: torch.device) -> torch.Tensor:
        values = piece.take(piece.weight.decode(torch.float32, device))
        if self._holds_decay(piece):
            return -values.exp()
        offset, gain = self._norm_change(piece.role)
        return (values + offset) * gain if offset else values

    def transformers_values(self, piece: Piece, values: torch.Tensor) -> torch.Tensor:
        """Undo what `values` does to a piece's numbers."""
        if self._holds_decay(piece):
            return (-values).log()
        offset, gain = self._norm_change(piece.role)
        return values / gain - offset if offset else values

    def _holds_decay(self, piece: Piece) -> bool:
        """Say whether the file has a recurrence's decay itself, where transformers has its logarithm."""
        return piece.role == "ssm_a"

    def _norm_change(self, role: str) -> tuple[float, float]:
        """Return what the file adds to a norm that is stored as an offset, and what it then multiplies that by."""
        if not (self.architecture.norm_offset and role.endswith("norm") and role != "ssm_norm"):
            return 0, 1
        return self.architecture.norm_offset, query_gain(self.checkpoint.config) if role == "attn_q_norm" else 1

    def role_of(self, module: str) -> str | None:
        return by_longest_end(ROLES | dict(self.architecture.roles), module)

    def _unrouted(self, place: int, layer: Layer, like: int | None = None) -> Iterator[Piece]:
        """Yield the tensors that transformers loads. A checkpoint may store more, such as unused projections."""
        loaded = self.checkpoint.layers[place if like is None else like].state_dict()
        for name, weight in ((name, weight) for name, weight in layer.weights.items() if name in loaded):
            module, _, kind = name.rpartition(".")
            lone = by_longest_end(LONE, name)
            if lone:
                yield self._arranged(Piece(f"blk.{place}.{lone}", weight.shape, weight, module))
                continue
            role = self.role_of(module)
            if not role or kind not in ("weight", "bias"):
                raise refusal(self.checkpoint, f"the tensor {name}")
            if kind == "bias" and role not in self.architecture.biases:
                raise refusal(self.checkpoint, f"a bias in {module}")
            ending = f"{'_shexp' if layer.experts and 'shared' in module else ''}.{kind}"
            for part, rows, shape in self._parts(role, weight.shape):
                yield self._arranged(Piece(f"blk.{place}.{part}{ending}", shape, weight, module, rows))

    def _parts(self, role: str, shape: tuple[int, ...]) -> list[tuple[str, Index, tuple[int, ...]]]:
        """Return the role, the rows and the shape of each tensor that a weight is split into."""
        if role == "ffn_gate_up":
            half = (shape[0] // 2, *shape[1:])
            return [("ffn_gate", slice(half[0]), half), ("ffn_up", slice(half[0], None), half)]
        if role == "attn_qkvz":  # each key head has its query, key, values and gates together
            config = self.checkpoint.config
            size = config.linear_key_head_dim
            by_key_head = _numbers(shape[0]).view(config.linear_num_key_heads, -1)
            values = by_key_head.shape[1] // 2 - size
            *qkv, gates = (rows.flatten() for rows in by_key_head.split([size, size, values, values], 1))
            split = {"attn_qkv": torch.cat(qkv), "attn_gate": gates}
            return [(part, rows, (len(rows), shape[1])) for part, rows in split.items()]
        if role == "attn_kv_b":
            config = self.checkpoint.config
            heads = config.num_attention_heads
            keys = config.qk_nope_head_dim
            values = config.v_head_dim
            rows = _numbers(shape[0]).view(heads, keys + values)
            return [
                (KEY_UP, rows[:, :keys].flatten(), (heads, shape[1], keys)),
                ("attn_v_b", rows[:, keys:].flatten(), (heads, values, shape[1])),
            ]
        return [(role, ALL, shape)]

    def _arranged(self, piece: Piece) -> Piece:
        """Return the piece with the shape and the order that llama.cpp reads it in."""
        config = self.checkpoint.config
        role = piece.role
        count = piece.shape[0]
        if role in ("ssm_conv1d", "shortconv.conv", "ffn_gate_inp_shexp"):
            piece = piece._replace(shape=tuple(side for side in piece.shape if side > 1))
        if role in ("attn_q", "attn_k") and self.architecture.permutes:
            return piece._replace(rows=_numbers(count).view(-1, 2, head_size(config) // 2).mT.flatten())
        if piece.module.startswith("linear_attn"):
            if role == "ssm_norm" or self.architecture.traits.groups_value_heads:
                return piece
            # The value heads go from grouped by key head to tiled. They come last, after any queries and keys.
            heads = config.linear_num_value_heads
            size = heads * (1 if role in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim)
            tiled = _numbers(size).view(config.linear_num_key_heads, -1, size // heads).transpose(0, 1).flatten()
            if role == "ssm_out":
                return piece._replace(columns=tiled)
            return piece._replace(rows=torch.cat([_numbers(count - size), count - size + tiled]))
        if role in ("ssm_a", "ssm_d"):
            return piece._replace(shape=(count, 1))
        if role == "ssm_norm":
            return piece._replace(shape=(mamba_groups(config), count // mamba_groups(config)))
        return piece

    def _expert(self, place: int, mlp: Mlp, number: int, count: int) -> Iterator[Piece]:
        hidden, width = mlp.down.shape
        ups = _gate_and_up(mlp) if mlp.gated else {"ffn_up": ALL}
        for kind, weights, shape in (("weight", mlp.ups, (width, hidden)), ("bias", mlp.up_biases, (width,))):
            for (role, rows), weight in zip(ups.items(), itertools.cycle(weights)):
                own = rows if len(weights) == 1 else ALL
                yield Piece(f"blk.{place}.{role}_exps.{kind}", (count, *shape), weight, rows=own, expert=number)
        for kind, down in (("weight", mlp.down), ("bias", mlp.down_bias)):
            if down:
                yield Piece(f"blk.{place}.ffn_down_exps.{kind}", (count, *down.shape), down, expert=number)


def empty_piece(name: str, shape: tuple[int, ...], module: str, checkpoint: Checkpoint) -> Piece:
    """Return a module's whole weight as a piece with a shape and no bytes."""
    weight = Weight(module, {".weight": Stored(torch.float32, shape, ())}, checkpoint.quantization)
    return Piece(name, shape, weight)


def by_longest_end(table: Mapping[str, str], path: str) -> str | None:
    parts = path.split(".")
    return next(filter(None, (table.get(".".join(parts[start:])) for start in range(len(parts)))), None)


def beside(index: Index, tensor: torch.Tensor) -> Index:
    """Return the index on the tensor's device. With one on the host, indexing would wait for a GPU."""
    return index if isinstance(index, slice) else upload(index, tensor.device)


def _numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device=CPU)


def _gate_and_up(mlp: Mlp) -> dict[str, slice]:
    return {"ffn_gate": mlp.gate_rows, "ffn_up": mlp.up_rows}
