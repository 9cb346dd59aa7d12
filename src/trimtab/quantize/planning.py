"""Turns `--quant`, `--size` or `--bits` into each tensor's type."""

import math
from collections.abc import Mapping
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.header import Gguf
from trimtab.formats.gguf.presets import FLOATS, Preset, preset_types
from trimtab.formats.gguf.types import DEFAULT_QUANT
from trimtab.formats.gguf.write.writer import file_bytes, header_bytes
from trimtab.quantize.allocation import allocate, estimated_kl, padded_bytes, smallest_bytes
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.system.terminal import note
from trimtab.values import bytes_of

RECORD_BYTES = 54_000  # room for the keys of 1,000 calibration records, which join the header later
Keys = Mapping[str, Any]  # a GGUF's metadata, besides the model's own


class Target:
    """A preset, or a budget for the allocator to spend."""

    def __init__(self, export: Conversion, preset: Preset | None, size: str | None, bits: float | None) -> None:
        self._export = export
        self._size = size
        self._bits = bits
        self._weights = sum(map(math.prod, export.shapes.values()))
        self.preset: Preset | None = None if size or bits else preset or DEFAULT_QUANT
        self.name = self.preset or (size.replace(" ", "") if size else f"{bits:g}bpw")

    @property
    def bits_per_weight(self) -> float:
        if not self.preset:
            return self._bits or 8 * bytes_of(self._size or "") / self._weights
        types = preset_types(self.preset, self._export.shapes, self._export.mxfp4)
        return 8 * sum(padded_bytes(types[name], shape) for name, shape in self._export.shapes.items()) / self._weights

    def check(self, keys: Keys) -> int:
        """Refuse a size that cannot be reached. Return the most bytes that the file will take."""
        header = self._export.preset_header(self.preset or "f16", keys)
        if self.preset:
            return file_bytes(header)
        overhead = header_bytes(header)
        smallest = smallest_bytes(self._export.shapes, self._export.mxfp4)
        budget = self._tensor_budget(keys)
        if budget < smallest:
            size = math.ceil((smallest + overhead + RECORD_BYTES) / 1e4) / 100
            bits = math.ceil(800 * smallest / self._weights) / 100
            raise InputError(
                f"{f'--size {self._size}' if self._size else f'--bits {self._bits:g}'} is out of reach: the smallest "
                f"types that this model's rows allow take about {size:.2f}MB, or {bits:g} bits for each weight; "
                "ask for more, or shrink the model first."
            )
        return min(overhead + budget, file_bytes(header))

    def plan(self, keys: Keys, sensitivity: Sensitivity | None) -> tuple[Gguf, float | None]:
        """Return the file's header, and an estimate of its KL where the matrices' sensitivity was measured."""
        shapes = self._export.shapes
        costs = sensitivity.by_name if sensitivity else {}
        if self.preset:
            types = preset_types(self.preset, shapes, self._export.mxfp4)
        else:
            types = allocate(shapes, costs, self._tensor_budget(keys), self._export.weights_read, self._export.mxfp4)
        wide = [shapes[name][-1] for name in types if types[name] == "F16" and shapes[name][-1] % 32]
        if wide and (self.preset not in FLOATS):
            note(f"{len(wide)} tensors stay F16, because rows of {wide[0]} are not a multiple of 32.")
        return self._export.header(types, keys, self.preset), estimated_kl(types, costs) if costs else None

    def _tensor_budget(self, keys: Keys) -> int:
        if self._size:
            return bytes_of(self._size) - header_bytes(self._export.preset_header("f16", keys))
        return int((self._bits or 0) * self._weights / 8)
