"""Says which of a checkpoint's weights make each of an mmproj's tensors, and how their values change on the way."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.tensors import by_longest_end
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.weight import Weight
from trimtab.text.tokenizer import Tokenizer

UNUSED = re.compile(r"vision_(model|tower)\.head\.")  # SigLIP's own pooling
LAYER = re.compile(r"\.(?:layers|blocks)\.(\d+)\.(.+)")
DEEPSTACK = re.compile(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)")
KIND = re.compile(r"(.*?)(?:\.linear)?(?:[._](weight|bias|(?:in|out)put_m(?:in|ax)))?$")
# A module's role in the file, by the end of its path. The longest end that is listed counts.
IN_LAYER = {
    **{"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "qkv": "attn_qkv"},
    **{"q_norm": "attn_q_norm", "k_norm": "attn_k_norm"},
    **dict.fromkeys(("out_proj", "o_proj", "attn.proj"), "attn_out"),
    **dict.fromkeys(("layer_norm1", "norm1", "attention_norm", "input_layernorm"), "ln1"),
    **dict.fromkeys(("layer_norm2", "norm2", "ffn_norm", "pre_feedforward_layernorm"), "ln2"),
    **dict.fromkeys(("fc1", "linear_fc1", "up_proj"), "ffn_up"),
    **dict.fromkeys(("fc2", "linear_fc2", "down_proj"), "ffn_down"),
    **{"gate_proj": "ffn_gate", "layer_scalar": "out_scale"},
    **{"post_attention_layernorm": "attn_post_norm", "post_feedforward_layernorm": "ffn_post_norm"},
}
PATCHES = "v.patch_embd"
POSITIONS = "v.position_embd"
AROUND_LAYERS = {
    **dict.fromkeys(("patch_embedding", "patch_embed.proj", "patch_conv", "input_proj", "patch_dense"), PATCHES),
    **dict.fromkeys(("position_embedding", "pos_embed", "position_embedding_table", "pos_embedding"), POSITIONS),
    **dict.fromkeys(("post_layernorm", "merger.norm"), "v.post_ln"),
    **dict.fromkeys(("mm_input_projection", "embedding_projection"), "mm.input_projection"),
    **{"patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"},
    **{"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "linear_1": "mm.1", "linear_2": "mm.2"},
    **{"ln_pre": "v.pre_ln", "multi_modal_projector.norm": "mm.input_norm", "merging_layer": "mm.patch_merger"},
    **{"mm_soft_emb_norm": "mm.soft_emb_norm", "modality_projection.proj": "mm.model.fc"},
}
LONE = {"std_bias": "v.std_bias", "std_scale": "v.std_scale"}
COLOURS = 3


class VisionTensor(NamedTuple):
    name: str
    weight: Weight
    change: Callable[[torch.Tensor], torch.Tensor] = torch.atleast_1d

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.change(torch.empty(self.weight.shape, device="meta")).shape)

    @property
    def type(self) -> str:
        is_matrix = len(self.shape) > 1 and POSITIONS not in self.name and ".embeddings." not in self.weight.name
        return "F16" if is_matrix else "F32"

    def values(self) -> torch.Tensor:
        return self.change(self.weight.decode(torch.float32))


def vision_tensors(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> Iterator[VisionTensor]:
    projector = keys.get("clip.projector_type") or keys["clip.vision.projector_type"]
    deepstack = [index for index, adds in enumerate(keys.get("clip.vision.is_deepstack_layers", ())) if adds]
    for weight in checkpoint.vision_weights:
        if UNUSED.search(weight.name):
            continue
        name = _name_of(weight.name, deepstack)
        if not name:
            raise InputError(f"{checkpoint.source.name}'s vision tower has {weight.name}, which has no place in GGUF.")
        yield from _arranged(VisionTensor(name, weight), projector, keys["clip.vision.attention.head_count"])
    if projector == "pixtral":
        yield _row_break(checkpoint)


def _name_of(stored: str, deepstack: list[int]) -> str | None:
    merger = DEEPSTACK.search(stored)
    if merger:
        return f"v.deepstack.{deepstack[int(merger[1])]}.{merger[2]}" if int(merger[1]) < len(deepstack) else None
    module, kind = KIND.findall(stored)[0]
    layer = LAYER.search(module)
    role = by_longest_end(IN_LAYER if layer else AROUND_LAYERS, module)
    if not role:
        return by_longest_end(LONE, stored)
    prefix = f"v.blk.{layer[1]}." if layer else ""
    return f"{prefix}{role}.{kind or 'weight'}"


def _arranged(tensor: VisionTensor, projector: str, heads: int) -> list[VisionTensor]:
    """Return the tensor with the shape and the order that llama.cpp reads it in."""
    name, weight, _ = tensor
    is_patch_matrix = name == f"{PATCHES}.weight"
    if projector == "qwen3vl_merger" and is_patch_matrix:  # one kernel for each of a patch's two frames
        first = VisionTensor(name, weight, lambda kernel: kernel[:, :, 0])
        return [first, VisionTensor(f"{name}.1", weight, lambda kernel: kernel[:, :, 1])]
    if projector == "gemma3" and name == "mm.soft_emb_norm.weight":
        return [tensor._replace(change=lambda offsets: offsets + 1)]
    if projector == "pixtral" and re.search(r"\.attn_[qk]\.", name):  # neighbours rotate, and not halves
        return [tensor._replace(change=lambda rows: rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2))]
    if projector == "gemma4v" and is_patch_matrix:
        return [tensor._replace(change=_by_colour)]
    if projector == "gemma4uv" and (is_patch_matrix or name.startswith("v.patch_norm.1.")):
        return [tensor._replace(change=lambda values: _by_colour(values).flatten(-3))]
    if projector == "gemma4uv" and name == f"{POSITIONS}.weight":
        return [tensor._replace(change=lambda table: table.transpose(0, 1))]
    return [tensor]


def _by_colour(values: torch.Tensor) -> torch.Tensor:
    """Turn [..., pixels x colours] into [..., colours, height, width]."""
    side = round((values.shape[-1] / COLOURS) ** 0.5)
    return values.unflatten(-1, (side, side, COLOURS)).movedim(-1, -3)


def _row_break(checkpoint: Checkpoint) -> VisionTensor:
    token = Tokenizer(checkpoint.source).ids.get("[IMG_BREAK]")
    if token is None:
        raise InputError(f"{checkpoint.source.name}'s tokenizer has no [IMG_BREAK].")
    return VisionTensor("v.token_embd.img_break", checkpoint.embedding.take(torch.tensor([token]), 0), torch.flatten)
