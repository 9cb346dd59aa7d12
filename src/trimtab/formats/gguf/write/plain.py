"""Writes tensors with no calibration: a whole plain export, or those of a calibrated file that GPTQ does not see."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.gguf.names import HASH_TABLE, TABLES
from trimtab.formats.gguf.presets import Preset
from trimtab.formats.gguf.write.encoding import FLOATS
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.formats.gguf.write.writer import GgufWriter
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.weight import CPU
from trimtab.models.provenance import gguf_record, seen_records
from trimtab.system.progress import progress


def write_plain_gguf(checkpoint: Checkpoint, preset: Preset, path: Path, device: torch.device) -> None:
    source = checkpoint.source
    conversion = Conversion(checkpoint, keeps_draft=False)
    checkpoint.check_last_norms()
    keys = vocabulary_keys(source, checkpoint.config.vocab_size)
    keys |= gguf_record(source.fingerprint, 0, seen_records(source))
    writer = GgufWriter(path, conversion.preset_header(preset, keys))
    write_outer(writer, conversion, device)
    for index in progress(range(len(checkpoint.layers)), "Writing"):
        write_pieces(writer, conversion, conversion.converter.pieces(index, checkpoint.layer(index)), device)
    writer.finish()


def write_outer(writer: TensorFile, conversion: TensorMap, device: torch.device, skip: Collection[str] = ()) -> None:
    """Write the tensors around the layers."""
    for name in conversion.outer.keys() - skip:
        weight = conversion.outer_weight(name)
        if name in TABLES:
            for first_row, slab in weight.slabs(device):
                writer.put_plain(name, slab, first_row)
        else:
            write_pieces(writer, conversion, [Piece(name, conversion.shapes[name], weight)], device)
    for name, divisors in conversion.computed.items():
        writer.put(name, divisors)


def write_pieces(writer: TensorFile, conversion: TensorMap, pieces: Iterable[Piece], device: torch.device) -> None:
    for piece in pieces:
        is_quantized = writer.types[piece.name] not in FLOATS
        values = conversion.converter.values(piece, device if is_quantized else CPU)
        if piece.role == HASH_TABLE and conversion.tokens:
            values = values[conversion.tokens]
        writer.put_plain(piece.name, values, piece.expert * len(values))
