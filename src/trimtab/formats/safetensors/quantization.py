"""Reads a checkpoint's quantization settings, and rewrites the lists in them that name modules."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trimtab.errors import InputError
from trimtab.models.mlx import reject_mlx_config
from trimtab.models.source import QUANTIZATION, Source

METHODS = ("fp8", "mxfp4", "modelopt", "compressed-tensors")
LAYER = re.compile(r"(?<![a-z_])((?:layers|h)\.)(\d+)(?=\.|$)(?:(\..*?experts\.)(\d+)(?=\.|$))?")
NOT_THE_DECODER = re.compile("vision|visual|audio|mtp")
PATTERN = re.compile(r"^re:|[\[(|?]|\d\*")  # in these, a number need not mean one layer


@dataclass(frozen=True)
class Quantization:
    method: str | None
    tile: tuple[int, int]  # the block size, which shapes cannot tell where blocks are partial
    powers_of_two: bool = False  # scales must be, whatever type they are stored in


def read_quantization(source: Source) -> Quantization:
    reject_mlx_config(source.name, source.config)
    text = source.config.get("text_config")
    settings = source.config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not isinstance(settings, dict):
        settings = {}
    from_modelopt = "quant_algo" in settings or source.read_json(QUANTIZATION)
    method = settings.get("quant_method") or ("modelopt" if from_modelopt else None)
    if (settings or method) and method not in METHODS:
        raise InputError(
            f"{source.name} is quantized by {method!r}, which is not read; use a release that is unquantized, "
            f"or made by {', '.join(METHODS)}."
        )
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise InputError(f"{source.name}'s weights are rotated or sparse, which is not read; use another release.")
    schemes = [scheme.get("weights") or {} for scheme in (settings.get("config_groups") or {}).values()]
    tiles = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes), (128, 128)]
    rows, columns = next(filter(None, tiles))
    return Quantization(method, (rows, columns), settings.get("scale_fmt") == "ue8m0")


@dataclass(frozen=True)
class Renumbering:
    """Rewrites module names in `ignore`, `targets`, `exclude_modules` and the like, wherever they stand."""

    layers: Mapping[int, int]  # each kept layer's old number, to its new one
    experts: Mapping[int, Sequence[int]]  # by a layer's old number, the old number of each expert that it now has
    tensor_names: Sequence[str]  # the source's

    def apply(self, settings: Any) -> Any:
        if isinstance(settings, dict):
            return {new: self.apply(value) for key, value in settings.items() for new in self._entries(key)}
        if isinstance(settings, list):
            renamed = (self._entries(old) if isinstance(old, str) else [self.apply(old)] for old in settings)
            return [new for entries in renamed for new in entries]
        return settings

    def _entries(self, entry: str) -> list[str]:
        if not (PATTERN.search(entry) and re.search(r"\d", entry)):
            return list(self._names(entry))
        # A pattern stays if it still picks the same modules. If not, they are spelled out.
        pattern = re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
        meant = [new for old, new in self._modules if pattern.match(old)]
        return [entry] if meant == [new for _, new in self._modules if pattern.match(new)] else meant

    @cached_property
    def _modules(self) -> list[tuple[str, str]]:
        old_names = dict.fromkeys(name.rpartition(".")[0] for name in self.tensor_names)
        return [(old, new) for old in old_names for new in self._names(old)]

    def _names(self, name: str) -> Iterator[str]:
        """Yield a module's new names: none if it is gone, and several if padding copies it."""
        found = LAYER.search(name)
        if NOT_THE_DECODER.search(name) or not found:
            yield name
        elif int(found[2]) in self.layers:
            layer = int(found[2])
            start = f"{name[: found.start()]}{found[1]}{self.layers[layer]}"
            rest = name[found.end() :]
            if found[4] is None or layer not in self.experts:
                yield start + name[found.end(2) :]
            else:
                sources = enumerate(self.experts[layer])
                yield from (f"{start}{found[3]}{new}{rest}" for new, old in sources if old == int(found[4]))
