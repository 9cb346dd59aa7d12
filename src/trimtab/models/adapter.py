"""Reads a LoRA adapter in peft's layout, and says what it does to each of its base's tensors. It reads no tensor.

LoRA (Hu et al., 2021) adds `scale * B @ A` to a matrix. DoRA (Liu et al., 2024) then gives each output's weights a
trained length. An adapter may also hold whole tensors or some tokens' rows, which replace the base's.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.errors import InputError
from trimtab.models.adapter_config import MERGE, AdapterConfig
from trimtab.models.shards import Header, read_headers

FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2}
FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# The same tensor's name has more or fewer of these on disk, in peft, and from one version of transformers to the next.
WRAPPERS = {"base_model", "base_layer", "modules_to_save", "model", "language_model", "vision_model", "transformer"}
WRAPPERS |= {"backbone"}  # Nemotron-H's name on disk for "model"
WRAPPERS |= {"token_adapter"}
TOKEN_ROWS = re.compile(r"(.+?)(?:\.token_adapter)?\.trainable_tokens_delta")
# What Granite, Mixtral and DeepSeek V4 call a mixture's parts on disk, and what transformers does.
RENAMED = {
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "block_sparse_moe.router.layer": "mlp.router",
    "block_sparse_moe": "mlp",
    "ffn.experts": "mlp.experts",
}
STACKS = ("gate_up_proj", "up_proj", "down_proj")  # of experts' matrices, in the order that peft wraps them
ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>\d+)\.(?P<matrix>\w+)\.weight")
# The stack that holds each of a gated expert's matrices, and which of how many parts of its outputs that is.
PLACES = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1, 2)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0, 1)),
}
NOWHERE = ("", 0, 1)
EMBEDDINGS = ("embed_tokens.weight", "wte.weight")
HEAD = "lm_head.weight"
NAME_THE_BASE = "name the 16-bit model that it was made from with --base"


@dataclass(frozen=True)
class Lora:
    """On a stack of experts, `a` has a run of rows for each expert, and the experts' columns of `b` alternate."""

    a: Header  # [experts * rank, inputs]
    b: Header  # [outputs, rank * experts]
    magnitude: Header | None  # DoRA's, [outputs]
    scale: float
    transposed: bool  # the matrix is stored as [inputs, outputs], as an embedding is
    experts: int = 1
    expert: int = 0  # the one that a matrix is of
    first_output: int = 0  # where a matrix is a part of a fused one


class TokenRows(NamedTuple):
    tokens: tuple[int, ...]
    values: Header  # [tokens, hidden]


@dataclass(frozen=True)
class Adapted(Header):
    """A tensor that is stored where its header says, and is to be read with `lora` merged in, as `merged_dtype`."""

    merged_dtype: str
    lora: Lora | None
    rows: TokenRows | None = None

    def member(self, index: int) -> "Adapted":
        """Return one expert of a stack."""
        size = self.size // self.shape[0]
        lora = self.lora and replace(self.lora, expert=index)
        return replace(self, shape=self.shape[1:], start=self.start + index * size, size=size, lora=lora)


class Adapter:
    def __init__(self, name: str, config: AdapterConfig, file: Path, base_config: Mapping[str, Any]) -> None:
        self.name = name
        self._config = config
        self._base_config = base_config
        self._whole: dict[str, Header] = {}
        self._rows: dict[str, TokenRows] = {}
        factors: dict[str, dict[str, Header]] = defaultdict(dict)
        for key, header in read_headers(file).items():
            if header.dtype not in FLOAT_BYTES:
                raise self._misfit(f"its {key} is {header.dtype}")
            found = FACTOR.fullmatch(key.removeprefix("base_model.model."))
            if found:
                factors[found[1]][found[2]] = header
            elif found := TOKEN_ROWS.fullmatch(key):
                self._rows[_bare(f"{found[1]}.weight")] = TokenRows(tuple(config.trained_tokens(found[1])), header)
            elif ".original_module." not in key:  # what a trained copy has replaced
                self._whole[_bare(key)] = header
        self._factors = {self._parameter(module, factors): own for module, own in factors.items()}
        if not (self._factors or self._whole or self._rows):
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
        headers = dict(base)
        names = {_bare(name): name for name in base}
        whole = dict(self._whole)
        rows = dict(self._rows)
        factors = dict(self._factors)
        embedding = next((name for name in EMBEDDINGS if name in names), None)
        if embedding in rows and self._is_tied:
            rows[HEAD] = rows[embedding]
        if embedding and HEAD not in names:
            if self._unties:
                names[HEAD] = HEAD
                headers[HEAD] = base[names[embedding]]
            else:  # the head is the embedding, of which peft saves a second copy
                whole.pop(HEAD, None)
                rows.pop(HEAD, None)
                factors = {parameter: own for parameter, own in factors.items() if _bare(parameter) != HEAD}
        loras = self._loras(factors, {key: headers[name] for key, name in names.items()})
        for key in sorted(whole.keys() | loras.keys() | rows.keys()):
            if key not in names:
                raise self._misfit(f"the base has no {key}")
            old = headers[names[key]]
            if old.dtype not in FLOAT_BYTES:
                raise InputError(f"{self.name} is a LoRA adapter, and its base's {key} is quantized; {NAME_THE_BASE}.")
            new = whole.get(key, old)
            if key in rows:
                self._check_rows(key, rows[key], new)
            adapted = Adapted(
                new.file, new.shape, new.dtype, new.start, new.size, old.dtype, loras.get(key), rows.get(key)
            )
            headers[names[key]] = adapted
        return headers

    def _loras(self, by_parameter: Mapping[str, Mapping[str, Header]], base: Mapping[str, Header]) -> dict[str, Lora]:
        """Return the LoRA of each tensor, by its bare name. A stack's experts may each be a tensor on disk."""
        singles = defaultdict(list)
        for key in base:
            found = ONE_EXPERT.fullmatch(key)
            if found:
                singles[found["experts"]].append(found)
        loras = {}
        for parameter, factors in by_parameter.items():
            key = _bare(parameter)
            module, _, stack = key.rpartition(".")
            if key in base:
                shape = self._whole.get(key, base[key]).shape
                loras[key] = self._lora(parameter, factors, shape)
                continue
            if module not in singles:
                raise self._misfit(f"the base has no {key}")
            experts = 1 + max(int(found["number"]) for found in singles[module])
            for found in singles[module]:
                own_stack, part, parts = (
                    (stack, 0, 1) if found["matrix"] == stack else PLACES.get(found["matrix"], NOWHERE)
                )
                if own_stack == stack:
                    outputs, *inputs = base[found[0]].shape
                    lora = self._lora(parameter, factors, (experts, parts * outputs, *inputs))
                    loras[found[0]] = replace(lora, expert=int(found["number"]), first_output=part * outputs)
        return loras

    def _parameter(self, wrapper: str, wrappers: Collection[str]) -> str:
        """Return the name of what a LoRA changes. peft wraps experts once for each stack, and names none."""
        module = wrapper.replace(".base_layer", "")
        if not module.endswith(".experts"):
            return f"{module}.weight"
        # A list of targets may name the dense layers' up_proj beside the experts' gate_up_proj.
        stacks = [stack for stack in STACKS if self._config.targets(f"{module}.{stack}")]
        if "gate_up_proj" in stacks and "up_proj" in stacks:
            stacks.remove("up_proj")
        nested = [module + ".base_layer" * depth for depth in reversed(range(len(stacks)))]
        if wrapper not in nested or not all(name in wrappers for name in nested):
            raise self._misfit(f"{wrapper} is not one of its target_parameters")
        return f"{module}.{stacks[nested.index(wrapper)]}"

    def _check_rows(self, key: str, rows: TokenRows, table: Header) -> None:
        is_within = all(0 <= token < table.shape[0] for token in rows.tokens)
        if not is_within or rows.values.shape != (len(rows.tokens), *table.shape[1:]):
            raise self._misfit(f"its trainable_token_indices are not rows of {key}")

    @property
    def _is_tied(self) -> bool:
        """Say whether peft took the base's head for its embedding. Those that are not tied say so in their configs."""
        config = {**self._base_config, **(self._base_config.get("text_config") or {})}
        has_own = HEAD in self._rows or "lm_head" in (self._config.modules_to_save or ())
        return not has_own and config.get("tie_word_embeddings") is not False

    @property
    def _unties(self) -> bool:
        """Say whether the embedding or the head was trained by itself, so that they can no longer be one tensor."""
        trained = {
            *map(_bare, self._factors),
            *(_bare(f"{module}.weight") for module in self._config.modules_to_save or ()),
        }
        touched = trained & {*map(_bare, self._factors), *self._whole} & {*EMBEDDINGS, HEAD}
        return bool(touched) and not self._config.ensure_weight_tying

    def _lora(self, parameter: str, factors: Mapping[str, Header], shape: tuple[int, ...]) -> Lora:
        """`shape` is that of the parameter, which is a matrix or a stack of them."""
        module = parameter.removesuffix(".weight")
        experts = shape[0] if len(shape) == 3 else 1
        a, b = (factors.get(name) or factors.get(f"embedding_{name}") for name in "AB")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0) or a.shape[0] % experts:
            raise self._misfit(f"{module} does not have two matrices of one rank")
        magnitude = factors.get("magnitude_vector")
        if magnitude and magnitude.shape != b.shape[:1]:
            raise self._misfit(f"{module} does not have a magnitude for each output")

        # peft goes by the kind of layer, whatever `fan_in_fan_out` says.
        family = self._base_config.get("model_type")
        is_conv1d = family == "gpt2" and ".c_" in module
        transposed = is_conv1d or (family == "gpt_oss" and len(shape) == 3) or "embedding_A" in factors
        adapted = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
        if adapted != shape[-2:]:
            raise self._misfit(f"{_bare(parameter)} is {list(shape)}, and its LoRA is for {list(adapted)}")
        target = parameter if self._config.targets(parameter) else module
        return Lora(a, b, magnitude, self._config.scale(target, a.shape[0] // experts), transposed, experts)

    def _misfit(self, how: str) -> InputError:
        base = self._config.base_model_name_or_path
        return InputError(f"{self.name} is a LoRA adapter that does not fit {base}: {how}; check the base, or {MERGE}.")


def _bare(name: str) -> str:
    for on_disk, in_transformers in RENAMED.items():
        name = name.replace(on_disk, in_transformers)
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)
