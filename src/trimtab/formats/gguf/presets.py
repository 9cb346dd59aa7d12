"""llama-quantize's presets, such as Q4_K_M: which type each tensor gets under each `--quant`."""

import math
import re
from collections.abc import Mapping
from typing import Literal, get_args

from pydantic import BeforeValidator

from trimtab.formats.gguf.names import PER_LAYER_EMBEDDING, float_type, is_matrix, is_routed, split_name
from trimtab.formats.gguf.types import EMBEDDING, HEAD, block_of, stored_bytes

Preset = Literal[
    "f16", "bf16", "q8_0", "q6_k", "q5_1", "q5_k_m", "q5_k_s", "q5_0", "q4_1", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl",
    "iq4_xs", "q3_k_l", "q3_k_m", "iq3_m", "iq3_s", "q3_k_s", "iq3_xs", "iq3_xxs", "q2_k", "q2_k_s", "iq2_m", "iq2_s",
    "iq2_xs", "iq2_xxs",
]  # fmt: skip
Shapes = Mapping[str, tuple[int, ...]]

ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
FLOATS = ("f16", "bf16")
NEED_DATA = ("iq3_xs", "iq3_xxs", "q2_k_s", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs")  # as they need llama.cpp's imatrix
MOSTLY = {"iq3_m": "IQ3_S", "iq3_xs": "IQ3_S", "iq2_m": "IQ2_S", "iq2_s": "IQ2_XS"}
WIDER_TABLE = ("iq3_xxs", "iq2_m", "iq2_s")  # whose untied embedding is IQ3_S
# For rows that are no multiple of 256. The IQ types fall back to IQ4_NL.
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def _preset_name(name: object) -> str:
    plain = str(name).strip().lower()
    return ALIASES.get(plain, plain)


PresetName = BeforeValidator(_preset_name)


def fits(type: str, shape: tuple[int, ...]) -> bool:
    return shape[-1] % block_of(type).weights == 0


def preset_types(preset: Preset, shapes: Shapes, mxfp4: bool = False) -> dict[str, str]:
    """Return each tensor's type. It is llama-quantize's, but for its rules for 8 experts, 70B models and an imatrix.

    With `mxfp4`, the routed experts come in that type, and keep it unless the preset gives them fewer bits.
    """
    depth = 1 + max(split_name(name).layer or 0 for name in shapes)
    rows = {split_name(name).role: shape[0] for name, shape in shapes.items() if len(shape) == 2}
    sharing = rows["attn_q"] // rows["attn_k"] if "attn_k" in rows and "attn_q" in rows else 1
    has_experts = rows.get("ffn_gate_inp", 0) >= 4
    usual = MOSTLY.get(preset) or re.sub("(?<=_K)_[SML]$", "", preset.upper())
    types = {}
    for name, shape in shapes.items():
        if not is_matrix(name, shape):
            types[name] = float_type(name)
            continue
        if preset in (*FLOATS, "q8_0"):
            wanted = usual
        elif name == (HEAD if HEAD in shapes else EMBEDDING):
            wanted = "Q5_K" if preset.startswith(("iq2", "iq3_xxs")) and fits("Q5_K", shape) else "Q6_K"
        elif name in (EMBEDDING, PER_LAYER_EMBEDDING):
            wanted = {"iq2_xxs": "Q2_K", "iq2_xs": "Q2_K"}.get(preset) or ("IQ3_S" if preset in WIDER_TABLE else usual)
        else:
            layer, role, _ = split_name(name)
            role = "attn_v" if role == "attn_qkv" else re.sub("_(exps|shexp)$", "", role)
            wanted = _departure(preset, role, layer or 0, depth, sharing >= 4, has_experts) or usual
        fallback = "IQ4_NL" if wanted.startswith("IQ") else FALLBACKS.get(wanted, wanted)
        types[name] = next(type for type in (wanted, fallback, "F16") if fits(type, shape))
        if mxfp4 and is_routed(name):
            types[name] = min("MXFP4", types[name], key=lambda type: stored_bytes(type, math.prod(shape)))
    return types


def uncalibrated_type(name: str, shape: tuple[int, ...]) -> str:
    """Return the smallest type that a tensor bears with no calibration, where its errors only cost speed."""
    if not is_matrix(name, shape):
        return float_type(name)
    wanted = "Q3_K" if is_routed(name) else "Q4_K"
    return next(type for type in (wanted, "IQ4_NL", "F16") if fits(type, shape))


def nearest_preset(types: Mapping[str, str], shapes: Shapes, mxfp4: bool) -> Preset:
    """Return the preset whose size is nearest that of these types, as a label for a mix that has none."""

    def size(types: Mapping[str, str]) -> int:
        return sum(stored_bytes(types[name], math.prod(shape)) for name, shape in shapes.items())

    presets: tuple[Preset, ...] = get_args(Preset)
    return min(presets, key=lambda preset: abs(size(preset_types(preset, shapes, mxfp4)) - size(types)))


def types_by_layer(types: Mapping[str, str]) -> tuple[dict[str, str], list[str], list[list[str]]]:
    """Arrange the matrices' types for a table: those outside the layers, the roles, and a row for each layer."""
    parts = {split_name(name)[:2]: type for name, type in types.items() if type != "F32"}
    roles = sorted({role for layer, role in parts if layer is not None})
    layers = sorted({layer for layer, _ in parts if layer is not None})
    outer = {role: type for (layer, role), type in parts.items() if layer is None}
    return outer, roles, [[parts.get((layer, role), "") for role in roles] for layer in layers]


def _departure(preset: Preset, role: str, layer: int, depth: int, grouped: bool, has_experts: bool) -> str | None:
    """Return a matrix's type where it is not the preset's usual one. `grouped`: 4 or more queries share a key."""
    first = layer < depth // 8
    last = layer >= 7 * depth // 8
    favoured = first or last or (layer - depth // 8) % 3 == 2
    if preset.startswith("iq2"):
        wider = "IQ3_S" if preset in ("iq2_s", "iq2_m") else None
        by_role = {
            "attn_v": "Q4_K" if grouped or has_experts else wider or "Q2_K",
            "ffn_down": (wider or "Q2_K") if first else None,
            "attn_output": wider,
        }
        return by_role.get(role)
    if role == "attn_v":
        if grouped and preset in ("q2_k", "q2_k_s", "iq3_xxs", "iq3_xs", "iq3_s", "iq4_nl", "iq4_xs"):
            return "Q5_K" if preset.startswith("iq4") else "Q4_K"
        rules = {"q2_k": "Q3_K", "iq3_m": "Q4_K", "q3_k_m": "Q5_K" if layer < 2 else "Q4_K", "q3_k_l": "Q5_K"}
        rules |= {"q4_k_s": "Q5_K"} if layer < 4 else {}
    elif role == "ffn_down":
        rules = {"q2_k": "Q3_K", "q3_k_m": "Q5_K" if layer < depth // 16 else "Q4_K", "q3_k_l": "Q5_K"}
        rules |= {"q2_k_s": "Q4_K", "iq3_m": "Q4_K", "q4_k_s": "Q5_K"} if first else {}
    elif role == "attn_output":
        rules = {"q2_k": "Q3_K", "iq3_xxs": "IQ3_S", "iq3_m": "Q4_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}
    elif role in ("attn_q", "attn_k"):
        rules = {"iq3_xs": "IQ3_XXS", "iq3_xxs": "IQ2_S"}
    else:
        rules = {} if first or last else {"iq3_xs": "IQ3_XXS"}
    if favoured and role in ("attn_v", "ffn_down") and preset in ("q4_k_m", "q5_k_m"):
        return "Q6_K"
    return rules.get(preset)
