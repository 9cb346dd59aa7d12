"""Writes a GGUF's header, and then its tensors' rows in any order."""

import tempfile
from pathlib import Path
from typing import Self, cast

import gguf
import numpy as np
import torch

from trimtab.formats.gguf.convert.restoring import stored_values
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.digest import seal
from trimtab.formats.gguf.header import ALIGNMENT, Gguf, padded_bytes, read_gguf
from trimtab.formats.gguf.types import block_of
from trimtab.formats.gguf.write.encoding import calibrated_encoder, encode
from trimtab.formats.gguf.write.rescaling import rescale, scaled_together
from trimtab.quantize.output_side import Encoder
from trimtab.quantize.sequential import Matrices


class GgufWriter:
    """A `TensorFile`."""

    def __init__(self, path: Path, header: Gguf, discards: bool = False) -> None:
        """Make the file at its full size, unless a stopped run left it. A writer that `discards` writes nothing."""
        self.path = path
        self.types = {name: tensor.type for name, tensor in header.tensors.items()}
        self.is_new = not (discards or path.exists())
        if self.is_new:
            staged = path.with_suffix(".header")
            size = _write_header(staged, header)
            with staged.open("r+b") as file:
                file.truncate(size + _tensor_bytes(header))
            staged.rename(path)
        self._tensors = {} if discards else read_gguf(path).tensors

    @classmethod
    def reopen(cls, path: Path) -> Self:
        return cls(path, read_gguf(path))

    def encoder(self, tensors: Matrices, hessians: torch.Tensor, scale_reach: int) -> Encoder:
        [type] = {self.types[name] for name in tensors}
        return calibrated_encoder(type, hessians, scale_reach)

    def put(self, name: str, data: torch.Tensor, first_row: int = 0) -> None:
        if self._tensors:
            with self.path.open("r+b") as file:
                file.seek(self._tensors[name].rows(first_row, 0).start)
                file.write(data.contiguous().cpu().numpy().data)

    def put_plain(self, name: str, values: torch.Tensor, first_row: int = 0) -> None:
        self.put(name, encode(name, values, self.types[name]), first_row)

    def read(self, piece: Piece) -> torch.Tensor:
        return stored_values(self._tensors[piece.name], piece)

    def scaled_together(self, name: str) -> int:
        return scaled_together(self.types[name])

    def rescale(self, name: str, gains: torch.Tensor) -> None:
        rescale(self._tensors[name], gains)

    def finish(self) -> None:
        if self._tensors:
            seal(self.path)


def file_bytes(header: Gguf) -> int:
    return header_bytes(header) + _tensor_bytes(header)


def _tensor_bytes(header: Gguf) -> int:
    return sum(padded_bytes(tensor.type, tensor.shape) for tensor in header.tensors.values())


def header_bytes(header: Gguf) -> int:
    """Return the bytes before the first tensor, which do not depend on the tensors' types."""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
        return _write_header(Path(folder, "header"), header)


def _write_header(path: Path, header: Gguf) -> int:
    metadata = dict(header.metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if value != []:  # the library refuses an empty array
            writer.add_key_value(key, value, kind)
    for tensor in header.tensors.values():
        stored = cast(gguf.GGMLQuantizationType, block_of(tensor.type).number)  # which the package may not know
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    size = path.stat().st_size
    return size + -size % ALIGNMENT
