"""Maps llama.cpp's rotary keys and tensors back to a config's `rope_parameters`."""

from typing import Any

from trimtab.formats.gguf.convert.restoring import decoded
from trimtab.formats.gguf.convert.rope import STILL
from trimtab.formats.gguf.source.settings import Settings
from trimtab.models.architectures import PARTIAL

DEFAULT_BASE = 10_000.0
LLAMA3_CONTEXT = 8192  # from which every model with that scaling was stretched


def rope_parameters(settings: Settings) -> dict[str, Any]:
    rope = plain_rope(settings.get("rope.freq_base", DEFAULT_BASE))
    rotated = settings.get("rope.dimension_count", settings.head_size)
    if rotated != settings.head_size:
        rope[PARTIAL] = rotated / settings.head_size
    sections = settings.get("rope.dimension_sections")
    if sections:
        rope["mrope_section"] = sections[:3]
    return rope | _stored_scaling(settings) | _keyed_scaling(settings)


def plain_rope(base: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": base}


def _keyed_scaling(settings: Settings) -> dict[str, Any]:
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor") or 1
    if kind == "none" or (kind in ("linear", "longrope") and factor == 1):
        return {}
    scaling = {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return scaling
    scaling["original_max_position_embeddings"] = _original_context(settings)
    scaling["attention_factor"] = settings.get("rope.scaling.yarn_attn_factor")
    scaling["beta_fast"] = settings.get("rope.scaling.yarn_beta_fast")
    scaling["beta_slow"] = settings.get("rope.scaling.yarn_beta_slow")
    scaling["truncate"] = settings.get("rope.scaling.yarn_truncate")
    multiplier = settings.get("rope.scaling.yarn_log_multiplier")
    if multiplier and settings.architecture == "deepseek2":
        scaling["mscale"] = scaling["mscale_all_dim"] = round(10 * multiplier, 6)
    elif multiplier:
        scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {key: value for key, value in scaling.items() if value is not None}


def _stored_scaling(settings: Settings) -> dict[str, Any]:
    """Return the scaling that a tensor holds. The caller checks that it gives that tensor again."""
    tensors = settings.file.tensors
    if "rope_factors_long.weight" in tensors:
        return {
            "rope_type": "longrope",
            "long_factor": decoded(tensors["rope_factors_long.weight"]).tolist(),
            "short_factor": decoded(tensors["rope_factors_short.weight"]).tolist(),
            "attention_factor": settings.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": _original_context(settings),
        }
    if "rope_freqs.weight" not in tensors:
        return {}
    slowing = decoded(tensors["rope_freqs.weight"])
    factor = round(float(slowing.max()), 3)
    if factor > STILL / 2:
        return {"rope_type": "proportional", PARTIAL: float((slowing < factor / 2).double().mean())}
    is_smooth = ((slowing > 1.001) & (slowing < factor - 0.001)).any()
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0 if is_smooth else 1.0,
        "original_max_position_embeddings": LLAMA3_CONTEXT,
    }


def _original_context(settings: Settings) -> int:
    return int(settings.get("rope.scaling.original_context_length") or settings["context_length"])
