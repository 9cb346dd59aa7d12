"""Reads peft's `adapter_config.json`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from trimtab.errors import InputError, reason
from trimtab.models.mlx import reject_mlx_adapter

UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "use_bdlora",
    "use_qalora",
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base too
MERGE = "merge it with peft's merge_and_unload, and name the saved model"


class AdapterConfig(BaseModel):
    """The keys of `adapter_config.json` that decide a merge, with peft's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # the base's
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters or ())

    def trained_tokens(self, module: str) -> list[int]:
        if not isinstance(self.trainable_token_indices, dict):
            return self.trainable_token_indices or []
        named = [tokens for name, tokens in self.trainable_token_indices.items() if module.endswith(name)]
        return named[0] if named else []

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter_config(name: str, settings: Mapping[str, Any]) -> AdapterConfig:
    """Check an adapter's settings, and refuse the kinds that are not merged here."""
    reject_mlx_adapter(name, settings)
    kind = settings.get("peft_type", "LORA")
    if kind != "LORA":
        raise InputError(f"{name} is an adapter of the kind {kind}, and only LoRA is read; {MERGE}.")
    for key in filter(settings.get, UNSUPPORTED):
        raise InputError(f"{name} is a LoRA adapter with {key}, which is not read; {MERGE}.")
    start = settings.get("init_lora_weights", True)
    if start not in PLAIN_STARTS:
        raise InputError(f"{name} is a LoRA adapter that started from {start}, which changes its base too; {MERGE}.")
    try:
        config = AdapterConfig.model_validate(settings)
        for key in config.alpha_pattern or ():
            re.compile(f"({key})")
    except (ValidationError, re.error) as error:
        raise InputError(f"{name}'s adapter_config.json is damaged ({reason(error)}); restore it.") from None
    return config
