"""From the flags of the lossy techniques to a `LossyConfig`."""

from typing import Any

from trimtab.commands.engine_options import LossyOptions
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import HEAD_SPARSITY, LEVELS, PROJECTIONS, LossyConfig
from trimtab.engine.packing import is_quantized
from trimtab.engine.shortcuts import can_be_sparse, skippable
from trimtab.errors import InputError
from trimtab.values import count_of, share_of

DEFAULT_SKIP_RATE = "10%"


def most_skipped(options: LossyOptions, depth: int) -> int:
    return min(count_of(options.max_skip_rate or DEFAULT_SKIP_RATE, depth), len(skippable(depth)))


def with_flags(setting: LossyConfig, options: LossyOptions, plan: GgufModel) -> LossyConfig:
    """A flag takes the place of its own technique's setting, and leaves the others."""
    changes: dict[str, Any] = {}
    depth, strategy = plan.hparams.depth, options.skip_layers or setting.skip_layers or "off"
    if options.sparsity:
        if (share := share_of(options.sparsity)) > LEVELS[-1]:
            raise InputError(f"--sparsity {options.sparsity} leaves nothing to compute with; give at most 95%.")
        changes |= {f"{name}_sparsity": share for name in PROJECTIONS}
    if options.skip_layers or options.max_skip_rate:
        most = min(most_skipped(options, depth), depth if options.skip_layers else setting.most_skipped)
        if options.skip_layers and strategy != "off" and not most:
            rate = options.max_skip_rate or DEFAULT_SKIP_RATE
            cure = "raise --max-skip-rate" if skippable(depth) else "leave --skip-layers out"
            raise InputError(f"--max-skip-rate {rate} lets none of this model's {depth} layers be skipped; {cure}.")
        skips = most and strategy != "off"
        changes |= {"skip_layers": strategy if skips else None, "most_skipped": most if skips else 0}
    if options.skip_experts:
        changes["skip_experts"] = share_of(options.skip_experts)
    if options.shortlist is not None:
        sparsity = setting.head_sparsity or HEAD_SPARSITY
        changes |= {"shortlist": options.shortlist, "head_sparsity": sparsity if options.shortlist else 0}
    return checked(setting | LossyConfig(**changes), plan)


def checked(setting: LossyConfig, plan: GgufModel) -> LossyConfig:
    if any(setting.sparsities) and not can_be_sparse(plan):
        raise InputError("--sparsity skips only quantized weights, and this file's are floats; use q8_0 or q4_0.")
    if setting.shortlist and not is_quantized(plan.head):
        raise InputError("--shortlist needs a quantized head, and this file's is floats; use q8_0 or q4_0.")
    if setting.skip_experts and plan.hparams.active == 1:
        raise InputError("--skip-experts needs a model whose tokens take several experts; leave it out.")
    return setting
