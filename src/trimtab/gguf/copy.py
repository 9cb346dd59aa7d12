"""Copies a GGUF with one more key. Its other keys and its tensors keep their bytes, and a split one is joined."""

import mmap
import struct
from pathlib import Path
from typing import BinaryIO

from trimtab.gguf.header import ALIGNMENT, BUFFER_BYTES, MAGIC, STRING, Cursor, Gguf, Tensor

VERSION = 3


def copy_with_text(file: Gguf, key: str, text: str, out: Path) -> None:
    """Copy the file to `out` with `key` set to `text`, in place of any key of that name."""
    parts, alignment = list(map(_stored_header, file.paths)), file.get("general.alignment", int, ALIGNMENT)
    entries = {name: entry for name, entry in parts[0][0].items() if name != key and not name.startswith("split.")}
    entries[key] = _string(key) + struct.pack("<I", STRING) + _string(text)
    described = {name: one for _, own in parts for name, one in own.items()}
    with out.open("wb") as target:
        target.write(MAGIC + struct.pack("<IQQ", VERSION, len(file.tensors), len(entries)) + b"".join(entries.values()))
        start = 0
        for name, tensor in file.tensors.items():
            target.write(described[name] + struct.pack("<Q", start))
            start += tensor.size + -tensor.size % alignment
        target.write(bytes(-target.tell() % alignment))
        for tensor in file.tensors.values():
            _copy(tensor, target)
            target.write(bytes(-tensor.size % alignment))


def _stored_header(path: Path) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the bytes of each key with its value, and of each tensor's description up to its place."""
    with path.open("rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as content:
        cursor, entries, tensors = Cursor(content), {}, {}
        cursor.numbers("I")
        tensor_count = cursor.count()
        for _ in range(cursor.count()):
            start, (key, _) = cursor.at, cursor.entry()
            entries[key] = content[start : cursor.at]
        for _ in range(tensor_count):
            start, tensor = cursor.at, cursor.tensor()
            tensors[tensor.name] = content[start : cursor.at - 8]
    return entries, tensors


def _copy(tensor: Tensor, target: BinaryIO) -> None:
    with tensor.path.open("rb") as source:
        source.seek(tensor.start)
        for done in range(0, tensor.size, BUFFER_BYTES):
            size = min(BUFFER_BYTES, tensor.size - done)
            if target.write(source.read(size)) < size:
                raise OSError(f"{tensor.path} ended early; it changed while it was being read.")


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
