"""Quantizes and writes one model in any format, as the pass over the layers hands it each matrix."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.names import is_matrix, split_name
from trimtab.formats.gguf.write.encoding import FLOATS, MXFP4
from trimtab.formats.gguf.write.plain import write_outer, write_pieces
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.transfers import download
from trimtab.layerwise import ranks
from trimtab.prune.removal import KeptLayer
from trimtab.quantize.block_types import check_half_range, extremes
from trimtab.quantize.output_side import Encoder, encode_in_stages
from trimtab.quantize.quantizer import Quantizer
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.quantize.sequential import Matrices


class QuantizingWriter:
    copies_bytes = False
    quantizer: Quantizer | None

    def __init__(
        self,
        file: TensorFile,
        conversion: TensorMap,
        draft: Sequence[Piece],
        sensitivity: Sensitivity | None,
        scale_reach: int,
        device: torch.device,
    ) -> None:
        self._conversion = conversion
        self._draft = draft
        self._scale_reach = scale_reach
        self._device = device
        self._file = file
        self.name = file.path.stem
        self.is_new = self._file.is_new
        self.quantizer = None
        if sensitivity:
            mxfp4_layers = (split_name(name).layer for name, type in self._file.types.items() if type == MXFP4)
            keeps_codes = {layer for layer in mxfp4_layers if layer is not None}
            self.quantizer = Quantizer(conversion, sensitivity, self._store, keeps_codes)

    def start(self) -> None:
        calibrated = self.quantizer.sensitivity.table_hessians if self.quantizer else ()
        write_outer(self._file, self._conversion, self._device, skip=calibrated)
        write_pieces(self._file, self._conversion, self._draft, self._device)

    def write_layer(self, place: int, layer: Layer) -> None:
        pieces = self._conversion.converter.pieces(place, layer)
        if self.quantizer:
            pieces = (piece for piece in pieces if not is_matrix(piece.name, piece.shape))
        write_pieces(self._file, self._conversion, pieces, self._device)

    def finish(self, kept: list[KeptLayer]) -> Path:
        self._file.finish()
        return self._file.path

    def _store(self, tensors: Matrices, hessians: torch.Tensor, first_row: int, output_hessians: Matrices) -> Matrices:
        """Tensors of one type are quantized together, as one of more rows."""
        _check_finite(tensors, hessians)
        names_by_type = defaultdict(list)
        for name in tensors:
            names_by_type[self._file.types[name]].append(name)

        stored = {}
        for type, names in names_by_type.items():
            encode = self._encoder({name: tensors[name] for name in names}, hessians)
            matrices = [tensors[name] for name in names]
            if type not in (*FLOATS, MXFP4) and output_hessians.keys() >= set(names):
                values, data = encode_in_stages(matrices, [output_hessians[name] for name in names], encode)
            else:
                values, data = encode(torch.cat(matrices, 1))
            del encode  # which holds a factorization
            total, data = download(values.sum(), data)
            if not total.isfinite():
                raise InputError(f"Quantizing {names[0]} gave values that are not finite; calibrate on more text.")
            rows = [tensors[name].shape[1] for name in names]
            for name, own_values, own_data in zip(names, values.split(rows, 1), data.split(rows, 1), strict=True):
                self._file.put(name, own_data.flatten(0, 1), first_row)
                stored[name] = own_values
        return stored

    def _encoder(self, tensors: Matrices, hessians: torch.Tensor) -> Encoder:
        """Each rank takes some of the matrices, or if they are too few, some rows of each."""
        axis = 0 if len(hessians) >= ranks.count() else 1
        encode = self._file.encoder(tensors, hessians if axis else ranks.own_part(hessians, 0), self._scale_reach)

        def encode_together(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            length = matrices.shape[axis]
            if length < ranks.count():
                return encode(matrices)
            values, data = encode(ranks.own_part(matrices, axis))
            return ranks.joined_parts(values, axis, length), ranks.joined_parts(data, axis, length)

        return encode_together


def _check_finite(tensors: Matrices, hessians: torch.Tensor) -> None:
    total, *ranges = download(hessians.sum(), *map(extremes, tensors.values()))
    if not total.isfinite():
        raise InputError(f"The inputs of {next(iter(tensors))} are not finite; restore the model.")
    for name, own_range in zip(tensors, ranges, strict=True):
        check_half_range(name, own_range)
