"""Writes a Hugging Face checkpoint one shard at a time. Bytes that did not change are copied, never decoded."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from trimtab.formats.safetensors.spill import raw_bytes
from trimtab.formats.safetensors.stored import DTYPES, Extent, Stored
from trimtab.formats.safetensors.vocabulary import SECOND_COPIES
from trimtab.models.shards import read_headers
from trimtab.models.source import COMPANIONS, INDEX, WEIGHTS, Source
from trimtab.system.paths import copy_bytes

ONE_FILE_BYTES = 500_000_000  # a model up to this size is joined into one file
SHARD_BYTES = 5_000_000_000
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_shard(tensors: Mapping[str, Stored], path: Path) -> None:
    """Write a safetensors file as the library lays it out. The library would need every tensor in memory.

    A tensor with a shape and no bytes gets room, to be filled later.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        tensor = tensors[name]
        offsets = [start, start + tensor.nbytes]
        start += tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            _write_tensor(tensors[name], file)
        file.truncate()


def _write_tensor(tensor: Stored, file: BinaryIO) -> None:
    if not tensor.pieces:
        file.seek(tensor.nbytes, os.SEEK_CUR)
    for piece in tensor.pieces:
        if isinstance(piece, Extent):
            copy_bytes(*piece, file)
        else:
            file.write(raw_bytes(piece.get()))


def write_sharded(tensors: Mapping[str, Stored], folder: Path) -> None:
    """Write a model's weights as one file, or as several with their index."""
    shards: dict[int, dict[str, Stored]] = defaultdict(dict)
    total = 0
    for name, tensor in tensors.items():
        shards[total // SHARD_BYTES][name] = tensor
        total += tensor.nbytes
    files = _shard_names(len(shards)) if len(shards) > 1 else [WEIGHTS]
    for file, shard in zip(files, shards.values(), strict=True):
        write_shard(shard, folder / file)
    if len(shards) > 1:
        _write_index(
            {name: file for file, shard in zip(files, shards.values(), strict=True) for name in shard}, total, folder
        )


def _shard_names(count: int) -> list[str]:
    return [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]


def _write_index(files: Mapping[str, str], total: int, folder: Path) -> None:
    write_json({"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))}, folder / INDEX)


class Shards:
    """A model's weights files, which can be written in any order and over several runs."""

    def __init__(self, folder: Path, count: int, most_bytes: int) -> None:
        self._folder = folder
        self._joined = most_bytes <= ONE_FILE_BYTES
        self._parent = folder.with_name("shards") if self._joined else folder
        self._names = _shard_names(count)
        self._folder.mkdir(exist_ok=True)
        self._parent.mkdir(exist_ok=True)

    def write(self, number: int, tensors: Mapping[str, Stored]) -> None:
        write_shard(tensors, self._parent / self._names[number])

    def finish(self) -> None:
        headers = {name: header for file in self._names for name, header in read_headers(self._parent / file).items()}
        if self._joined:
            write_shard({name: Stored.at(header) for name, header in headers.items()}, self._folder / WEIGHTS)
            return
        total = sum(header.size for header in headers.values())
        _write_index({name: header.file.name for name, header in headers.items()}, total, self._folder)


def write_companions(source: Source, changed: Mapping[str, dict[str, Any]], folder: Path) -> None:
    """Copy the config, tokenizer, chat template, licence and so on, but for the JSON files that `changed`."""
    patterns = ("config.json", *COMPANIONS)
    stale = {source.folder / name for name in SECOND_COPIES if "tokenizer.json" in changed}
    for path in {path for pattern in patterns for path in source.folder.glob(pattern) if path.is_file()} - stale:
        target = folder / path.relative_to(source.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    for name, content in changed.items():
        if content != source.read_json(name):
            write_json(content, folder / name)


def write_json(content: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
