"""Reads a LoRA adapter in peft's layout, and says what it does to each of its base's tensors. It reads no tensor.

LoRA (Hu et al., 2021) adds `scale * B @ A` to a matrix. DoRA (Liu et al., 2024) then gives each output's weights a
trained length. An adapter may also hold whole tensors, which replace the base's.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from trimtab.errors import InputError, reason
from trimtab.models.shards import Header, read_headers

FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2}
FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# The same tensor's name has more or fewer of these on disk, in peft, and from one version of transformers to the next.
WRAPPERS = {"base_model", "base_layer", "modules_to_save", "model", "language_model", "vision_model", "transformer"}
WRAPPERS |= {"backbone"}  # Nemotron-H's name on disk for "model"
EMBEDDINGS, HEAD = ("embed_tokens.weight", "wte.weight"), "lm_head.weight"
UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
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

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class Lora:
    a: Header  # [rank, inputs]
    b: Header  # [outputs, rank]
    magnitude: Header | None  # DoRA's, [outputs]
    scale: float
    transposed: bool  # the matrix is stored as [inputs, outputs], as an embedding is


@dataclass(frozen=True)
class Adapted(Header):
    """A tensor that is stored where its header says, and is to be read with `lora` merged in, as `merged_dtype`."""

    merged_dtype: str
    lora: Lora | None


def read_adapter_config(name: str, settings: Mapping[str, Any]) -> AdapterConfig:
    """Check an adapter's settings, and refuse the kinds that are not merged here."""
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise InputError(f"{name} is an adapter of the kind {kind}, and only LoRA is read; {MERGE}.")
    for key in filter(settings.get, UNSUPPORTED):
        raise InputError(f"{name} is a LoRA adapter with {key}, which is not read; {MERGE}.")
    if (start := settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise InputError(f"{name} is a LoRA adapter that started from {start}, which changes its base too; {MERGE}.")
    try:
        config = AdapterConfig.model_validate(settings)
        for key in config.alpha_pattern or ():
            re.compile(f"({key})")
    except (ValidationError, re.error) as error:
        raise InputError(f"{name}'s adapter_config.json is damaged ({reason(error)}); restore it.") from None
    return config


class Adapter:
    def __init__(self, name: str, config: AdapterConfig, file: Path, base_config: Mapping[str, Any]) -> None:
        self.name, self._config, self._base_config = name, config, base_config
        self._whole: dict[str, Header] = {}
        factors: dict[str, dict[str, Header]] = defaultdict(dict)
        for key, header in read_headers(file).items():
            if header.dtype not in FLOAT_BYTES:
                raise self._misfit(f"its {key} is {header.dtype}")
            if found := FACTOR.fullmatch(key.removeprefix("base_model.model.")):
                factors[found[1]][found[2]] = header
            elif ".original_module." not in key:  # what a trained copy has replaced
                self._whole[_bare(key)] = header
        self._loras = {_bare(f"{module}.weight"): self._lora(module, own) for module, own in factors.items()}
        if not (self._loras or self._whole):
            raise InputError(f"{file} holds no tensors; save the adapter again.")

    @property
    def merged_config(self) -> dict[str, Any]:
        """Return the base's config.json as the adapter leaves it: with any added tokens, and perhaps its own head."""
        config = dict(self._base_config)
        text = config
        if config.get("text_config"):
            text = config["text_config"] = dict(config["text_config"])
        for table in filter(None, map(self._whole.get, EMBEDDINGS)):
            text["vocab_size"] = table.shape[0]
        if self._unties:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        return config

    def apply(self, base: Mapping[str, Header]) -> dict[str, Header]:
        """Return the base's headers, with an `Adapted` one for each tensor that changes."""
        headers, names = dict(base), {_bare(name): name for name in base}
        whole, loras = dict(self._whole), dict(self._loras)
        if HEAD not in names and (embedding := next((name for name in EMBEDDINGS if name in names), None)):
            if self._unties:
                names[HEAD], headers[HEAD] = HEAD, base[names[embedding]]
            else:  # the head is the embedding, of which peft saves a second copy
                whole.pop(HEAD, None), loras.pop(HEAD, None)
        for key in sorted(whole.keys() | loras.keys()):
            if key not in names:
                raise self._misfit(f"the base has no {key}")
            old, lora = headers[names[key]], loras.get(key)
            if old.dtype not in FLOAT_BYTES:
                cure = "name its 16-bit release as base_model_name_or_path in adapter_config.json"
                raise InputError(f"{self.name} is a LoRA adapter, and its base's {key} is quantized; {cure}.")
            new = whole.get(key, old)
            if lora and (shape := (lora.b.shape[0], lora.a.shape[1])[:: -1 if lora.transposed else 1]) != new.shape:
                raise self._misfit(f"{key} is {list(new.shape)}, and its LoRA is for {list(shape)}")
            headers[names[key]] = Adapted(new.file, new.shape, new.dtype, new.start, new.size, old.dtype, lora)
        return headers

    @property
    def _unties(self) -> bool:
        """Say whether the embedding or the head was trained by itself, so that they can no longer be one tensor."""
        trained = {*self._loras, *(_bare(f"{module}.weight") for module in self._config.modules_to_save or ())}
        touched = trained & {*self._loras, *self._whole} & {*EMBEDDINGS, HEAD}
        return bool(touched) and not self._config.ensure_weight_tying

    def _lora(self, module: str, factors: Mapping[str, Header]) -> Lora:
        a, b = (factors.get(name) or factors.get(f"embedding_{name}") for name in "AB")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
            raise self._misfit(f"{module} does not have two matrices of one rank")
        if (magnitude := factors.get("magnitude_vector")) and magnitude.shape != b.shape[:1]:
            raise self._misfit(f"{module} does not have a magnitude for each output")
        # peft goes by the kind of layer, whatever `fan_in_fan_out` says. GPT-2's are the transposed ones.
        is_conv1d = self._base_config.get("model_type") == "gpt2" and ".c_" in module
        return Lora(a, b, magnitude, self._config.scale(module, a.shape[0]), is_conv1d or "embedding_A" in factors)

    def _misfit(self, how: str) -> InputError:
        base = self._config.base_model_name_or_path
        return InputError(f"{self.name} is a LoRA adapter that does not fit {base}: {how}; check the base, or {MERGE}.")


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)
