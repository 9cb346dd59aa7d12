"""What sets one format of quantized safetensors apart from another: its names, its types and its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import ALL, ROLES, Converter, Index, Piece
from trimtab.formats.gguf.names import split_name
from trimtab.formats.packed.types import Floats, PackedType
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.architectures import POST_NORM, Architecture

EXACT_ROLES = ("exp_probs_b", "ssm_a")  # which runtimes keep in float32


class Slot(NamedTuple):
    """Where a tensor goes, or one expert's part of it, as it would be named and shaped unquantized."""

    name: str
    shape: tuple[int, ...]


class Format(Protocol):
    """Making one, from the original, refuses a model that the format's runtime lacks."""

    converter_settings: Architecture

    def options(self, name: str, shape: tuple[int, ...]) -> list[PackedType]:
        """Return the types that a matrix can take."""

    def group_of(self, name: str) -> str:
        """Return a name that is the same for the matrices that must have one type."""

    def slots(self, tensors: TensorMap) -> dict[str, list[Slot]]:
        """Return for each tensor one slot, or one for each of its experts."""

    def config(self, layout: "Layout") -> dict[str, Any]: ...


@dataclass(frozen=True)
class Layout:
    """One model in one format. The keys are the tensors' names in GGUF."""

    tensors: TensorMap
    slots: Mapping[str, list[Slot]]
    types: Mapping[str, PackedType]


class PlainConverter(Converter):
    """Leaves weights as transformers has them, but for an offset that its architecture adds to norms."""

    def _parts(self, role: str, shape: tuple[int, ...]) -> list[tuple[str, Index, tuple[int, ...]]]:
        return super()._parts(role, shape) if role == "ffn_gate_up" else [(role, ALL, shape)]

    def _arranged(self, piece: Piece) -> Piece:
        return piece

    def _holds_decay(self, piece: Piece) -> bool:
        return False


def plain_architecture(checkpoint: Checkpoint, *, norm_offset: int = 0, splits_mlp: bool = False) -> Architecture:
    """Return a `PlainConverter`'s settings. Unless it `splits_mlp`, a fused gate and up stay one matrix."""
    roles = POST_NORM if checkpoint.family.norm_after_mlp else ()
    fused = () if splits_mlp else (("input_linear", "ffn_up"),)
    return Architecture("", roles=(*roles, *fused), norm_offset=norm_offset, biases=(*ROLES.values(),))


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the type of the scales and of all that is not quantized. Runtimes compute in it."""
    config = checkpoint.source.config
    declared = (part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return torch.float16 if "float16" in declared else torch.bfloat16


def float_type(name: str, dtype: torch.dtype) -> Floats:
    return Floats(torch.float32 if split_name(name).role in EXACT_ROLES else dtype)


def with_dtype(config: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Return the config with the dtype under its old key and its new one, and with no word of any quantization."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if plain.get("text_config"):
        plain["text_config"] = with_dtype(plain["text_config"], dtype)
    return plain | dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
