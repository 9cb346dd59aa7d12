"""MLX, as mlx-lm loads it: the language model alone, under mlx-lm's own names."""

from collections import Counter
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.restoring import is_stacked
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.names import split_name
from trimtab.formats.gguf.types import HEAD
from trimtab.formats.packed.layout import Layout, Slot, model_dtype, plain_architecture, with_dtype
from trimtab.formats.packed.mlx_config import check_settings, mlx_config
from trimtab.formats.packed.types import AFFINE_ERRORS, WEIGHT, Affine, Floats, PackedType
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import decoder_of, path_of

UNQUANTIZED = ("attn_kv_b",)  # mlx-lm would split it, and quantize its parts again
CONVOLUTIONS = ("ssm_conv1d", "shortconv.conv")
MLP_MODULES = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}


class Mlx:
    """A `Format`."""

    def __init__(self, original: Checkpoint) -> None:
        if not original.family.mlx:
            raise InputError(
                f"{original.source.name} is of type {original.source.config['model_type']!r}, which is not written "
                "for MLX; use --to gguf or --to checkpoint."
            )
        check_settings(original, original.family.mlx)
        self._names = original.family.mlx
        self._dtype = model_dtype(original)
        self.converter_settings = plain_architecture(
            original, norm_offset=self._names.norm_offset, splits_mlp=bool(self._names.splits_mlp)
        )

    def options(self, name: str, shape: tuple[int, ...]) -> list[PackedType]:
        types = [Affine(self._dtype, bits, group) for bits, errors in AFFINE_ERRORS.items() for group in errors]
        usable = [type for type in types if type.takes(shape[-1]) and split_name(name).role not in UNQUANTIZED]
        return [*usable, Floats(self._dtype)]

    def group_of(self, name: str) -> str:
        return name

    def slots(self, tensors: TensorMap) -> dict[str, list[Slot]]:
        skeleton = tensors.checkpoint.skeleton
        decoder = path_of(skeleton, decoder_of(skeleton))
        names = self._names
        slots = {}
        for name, path in tensors.outer.items():
            inside = f"lm_head{WEIGHT}" if name == HEAD else names.decoder + path.removeprefix(decoder)
            slots[name] = [Slot(names.wrapper + inside, tensors.shapes[name])]
        for index in range(len(tensors.checkpoint.layers)):
            for piece in tensors.layer_pieces(index):
                shape = piece.shape
                if piece.role in CONVOLUTIONS and len(shape) == 3:
                    shape = (shape[0], shape[2], shape[1])  # which moves no byte, since one of the two is 1
                name = f"{names.wrapper}{names.decoder}.layers.{index}.{self._inner_name(piece)}"
                slots[piece.name] = [Slot(name, shape)]
        return slots

    def config(self, layout: Layout) -> dict[str, Any]:
        config = with_dtype(mlx_config(layout.tensors.checkpoint, self._names, layout.tensors.tied), self._dtype)
        quantized = {name: type for name, type in layout.types.items() if isinstance(type, Affine)}
        if not quantized:
            return config
        [(usual, _)] = Counter(quantized.values()).most_common(1)
        settings: dict[str, Any] = _settings(usual)
        for name, type in quantized.items():
            if type != usual:
                settings[layout.slots[name][0].name.removesuffix(WEIGHT)] = _settings(type)
        return config | {"quantization": settings, "quantization_config": settings}

    def types_in(self, config: dict[str, Any], slots: dict[str, list[Slot]], stored: set[str]) -> dict[str, Affine]:
        """Return the types of the quantized matrices, as mlx-lm finds them from a config and the `stored` names."""
        types = {}
        for name, [slot] in slots.items():
            module = slot.name.removesuffix(WEIGHT)
            if f"{module}.scales" in stored:
                settings = config["quantization"].get(module, config["quantization"])
                types[name] = Affine(self._dtype, settings["bits"], settings["group_size"])
        return types

    def _inner_name(self, piece: Piece) -> str:
        _, role, kind = split_name(piece.name)
        modules = MLP_MODULES | dict(self._names.expert_modules)
        if is_stacked(piece):
            return f"{self._names.experts}.{modules[role.removesuffix('_exps')]}.{kind}"
        if self._names.splits_mlp and role in MLP_MODULES:
            return f"{self._names.splits_mlp}.{MLP_MODULES[role]}.{kind}"
        name = piece.weight.name
        for old, new in self._names.renamed:
            name = name.replace(old, new)
        return name


def _settings(type: Affine) -> dict[str, Any]:
    return {"group_size": type.group, "bits": type.bits, "mode": "affine"}
