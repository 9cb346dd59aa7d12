"""compressed-tensors, within vLLM's rules and what transformers loads."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.restoring import is_stacked
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.names import is_routed, split_name
from trimtab.formats.gguf.types import HEAD
from trimtab.formats.packed.layout import Layout, Slot, model_dtype, plain_architecture, with_dtype
from trimtab.formats.packed.types import SYMMETRIC_ERRORS, Floats, Nvfp4, PackedType, RowFp8, Symmetric
from trimtab.formats.safetensors.layer import NUMBER
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import has_empty_tower
from trimtab.values import Scheme

SCHEME_BITS = {"w4a16": 4, "w8a16": 8}
# vLLM fuses these into one matrix, under the role on the right.
FUSED = {"attn_k": "attn_q", "attn_v": "attn_q", "attn_gate": "attn_qkv", "attn_kv_a_mqa": "attn_q_a"}
FUSED |= {"ffn_gate": "ffn_up", "ffn_gate_shexp": "ffn_up_shexp"}
# The embeddings, and matrices that are narrower than a kernel's tile or that vLLM may build unquantized.
UNQUANTIZED = ("token_embd", "per_layer_token_embd", "ssm_alpha", "ssm_beta", "ssm_ba", "inp_gate", "proj")
EXPERTS = "experts"  # one group for all layers' experts, since transformers decodes them all by one scheme
EXPERT_MODULES = {"ffn_gate_exps": "gate_proj", "ffn_up_exps": "up_proj", "ffn_down_exps": "down_proj"}
BESIDE_THE_TEXT = "re:.*(vision|visual|audio|projector|connector|mtp).*"
FP8_INPUTS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}


class CompressedTensors:
    """A `Format`. With no `scheme`, it mixes 4 and 8 bits."""

    def __init__(self, original: Checkpoint, scheme: Scheme | None) -> None:
        lacking = original.family.compressed_tensors_lacks
        if lacking:
            raise InputError(
                f"{original.source.name} is of type {original.source.config['model_type']!r}, which is not written as "
                f"compressed-tensors, since {lacking}; use --to gguf or --to checkpoint."
            )
        if has_empty_tower(original.skeleton):
            raise InputError("A checkpoint of Qwen3-VL needs its vision tower, which a GGUF lacks; use --to gguf.")
        if original.family.numbers_matrices and NUMBER not in original.first_expert.down.name:
            raise InputError(
                f"{original.source.name} has its experts under other names than vLLM's; "
                "use a checkpoint that has a w1, a w2 and a w3 for each."
            )
        self._original = original
        self._scheme = scheme
        self._dtype = model_dtype(original)
        self.converter_settings = plain_architecture(original)

    def options(self, name: str, shape: tuple[int, ...]) -> list[PackedType]:
        floats = Floats(self._dtype)
        keeps_head = self._scheme or not self._original.family.vllm_quantizes_head
        if split_name(name).role in UNQUANTIZED or (name == HEAD and keeps_head):
            return [floats]
        sides = shape[1:] if is_routed(name) else shape[-1:]  # an expert's outputs are its other matrices' inputs
        usable = [type for type in self._types() if all(map(type.takes, sides))]
        return [*usable, floats][:1] if self._scheme else [*usable, floats]

    def group_of(self, name: str) -> str:
        layer, role, kind = split_name(name)
        return EXPERTS if is_routed(name) else f"{layer}.{FUSED.get(role, role)}.{kind}"

    def slots(self, tensors: TensorMap) -> dict[str, list[Slot]]:
        """Tensors keep the original's names on disk, which are those that vLLM knows."""
        original = self._original
        slots = defaultdict(list)
        for name, path in tensors.outer.items():
            slots[name].append(Slot(original.stored_name(path), tensors.shapes[name]))
        for index in range(len(tensors.checkpoint.layers)):
            for piece in tensors.layer_pieces(index):
                shape = piece.shape[1:] if is_stacked(piece) else piece.shape
                slots[piece.name].append(Slot(f"{original.layer_prefix}.{index}.{self._inner_name(piece)}", shape))
        return dict(slots)

    def config(self, layout: Layout) -> dict[str, Any]:
        """Modules are named by patterns, since transformers and vLLM each rename what leads to a layer's blocks."""
        layers: dict[tuple[PackedType, str], list[int]] = defaultdict(list)
        for index in range(len(layout.tensors.checkpoint.layers)):
            for piece in layout.tensors.layer_pieces(index):
                if len(piece.shape) > 1 and split_name(piece.name).kind == "weight":
                    layers[layout.types[piece.name], _module_pattern(piece)].append(index)

        targets: dict[PackedType, list[str]] = defaultdict(list)
        for (type, module), indices in sorted(layers.items(), key=lambda item: rf"\.{EXPERTS}" not in item[0][1]):
            targets[type].append(_in_layers(indices, module))
        targets[layout.types.get(HEAD, Floats(self._dtype))].append("re:.*lm_head$")
        ignored = [BESIDE_THE_TEXT, *self._draft_layers(layout)]
        for type in [type for type in targets if isinstance(type, Floats)]:
            ignored += targets.pop(type)

        config = with_dtype(layout.tensors.checkpoint.source.config, self._dtype)
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = layout.tensors.tied
        return config | {"quantization_config": _quantization_config(targets, ignored)} if targets else config

    def _types(self) -> list[PackedType]:
        """Return the scheme's types, those with larger groups first."""
        if self._scheme == "fp8":
            return [RowFp8(self._dtype)]
        if self._scheme == "nvfp4":
            return [Nvfp4(self._dtype)]
        bit_widths = [SCHEME_BITS[self._scheme]] if self._scheme else SYMMETRIC_ERRORS
        return [
            Symmetric(self._dtype, bits, group) for bits in bit_widths for group in reversed(SYMMETRIC_ERRORS[bits])
        ]

    def _inner_name(self, piece: Piece) -> str:
        if not is_stacked(piece):
            return self._original.stored_inner_names.get(piece.weight.name, piece.weight.name)
        expert = self._original.first_expert
        weight = {"ffn_gate_exps": expert.ups[0], "ffn_up_exps": expert.ups[-1], "ffn_down_exps": expert.down}[
            piece.role
        ]
        if NUMBER in weight.name:
            return weight.name.replace(NUMBER, str(piece.expert))
        return f"{self._original.family.in_mlp(EXPERTS)}.{piece.expert}.{EXPERT_MODULES[piece.role]}.weight"

    def _draft_layers(self, layout: Layout) -> list[str]:
        """Return a pattern for the blocks of a draft head that are numbered as further layers."""
        depth = len(layout.tensors.checkpoint.layers)
        numbered = [prefix for prefix in self._original.drafts if prefix.startswith(self._original.layer_prefix)]
        return [_in_layers(range(depth, depth + len(numbered)), ".*")] if numbered else []


def _module_pattern(piece: Piece) -> str:
    if is_stacked(piece):
        return rf"\w+\.{EXPERTS}\.\d+\.\w+"
    if piece.role in ("attn_q", "attn_k", "attn_v"):  # vLLM wants all three named, though Gemma 4 may lack some
        return r"\w+\.[qkv]_proj"
    block, _, rest = piece.module.partition(".")
    return rf"\w+\.{re.escape(rest)}" if rest else block


def _in_layers(indices: Iterable[int], module: str) -> str:
    return rf"re:.*layers\.({'|'.join(map(str, dict.fromkeys(indices)))})\.{module}$"


def _quantization_config(targets: dict[PackedType, list[str]], ignored: list[str]) -> dict[str, Any]:
    """transformers takes the first group that names experts for theirs, so that one has to come first."""
    groups = [{"targets": own, **_group_settings(type)} for type, own in targets.items()]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }


def _group_settings(type: PackedType) -> dict[str, Any]:
    weights: dict[str, Any] = {"symmetric": True, "dynamic": False}
    if isinstance(type, Symmetric):
        weights |= {"num_bits": type.bits, "type": "int", "strategy": "group", "group_size": type.group}
        return {"format": "pack-quantized", "weights": weights}
    if isinstance(type, Nvfp4):
        weights |= {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": type.block_type.block}
        return {"format": "nvfp4-pack-quantized", "weights": weights}
    weights |= {"num_bits": 8, "type": "float", "strategy": "channel"}
    return {"format": "float-quantized", "weights": weights, "input_activations": FP8_INPUTS}
