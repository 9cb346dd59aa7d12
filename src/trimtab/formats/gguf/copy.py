"""Copies a GGUF with one more key. Its other keys and its tensors keep their bytes, and a split one is joined."""

import mmap
import struct
from pathlib import Path

from trimtab.formats.gguf.header import ALIGNMENT, MAGIC, STRING, Cursor, Gguf
from trimtab.system.paths import copy_bytes

VERSION = 3


def copy_with_text(file: Gguf, key: str, text: str, out: Path) -> None:
    """Copy the file to `out` with `key` set to `text`, in place of any key of that name."""
    parts = list(map(_stored_header, file.paths))
    alignment = file.get("general.alignment", int, ALIGNMENT)
    entries = {name: entry for name, entry in parts[0][0].items() if name != key and not name.startswith("split.")}
    entries[key] = _string(key) + struct.pack("<I", STRING) + _string(text)
    described = {name: tensor for _, own in parts for name, tensor in own.items()}
    with out.open("wb") as target:
        target.write(MAGIC + struct.pack("<IQQ", VERSION, len(file.tensors), len(entries)) + b"".join(entries.values()))
        start = 0
        for name, tensor in file.tensors.items():
            target.write(described[name] + struct.pack("<Q", start))
            start += tensor.size + -tensor.size % alignment
        target.write(bytes(-target.tell() % alignment))
        for tensor in file.tensors.values():
            copy_bytes(tensor.path, tensor.start, tensor.size, target)
            target.write(bytes(-tensor.size % alignment))


def _stored_header(path: Path) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the bytes of each key with its value, and of each tensor's description up to its place."""
    with path.open("rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as content:
        cursor = Cursor(content)
        entries = {}
        tensors = {}
        cursor.numbers("I")
        tensor_count = cursor.count()
        for _ in range(cursor.count()):
            start = cursor.at
            key, _ = cursor.entry()
            entries[key] = content[start : cursor.at]
        for _ in range(tensor_count):
            start = cursor.at
            tensor = cursor.tensor()
            tensors[tensor.name] = content[start : cursor.at - 8]
    return entries, tensors


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
