"""Copies a GGUF with one more key. Every other byte of its keys and tensors stays as it is."""

import mmap
import shutil
import struct
from pathlib import Path

from trimtab.gguf.header import ALIGNMENT, STRING, Cursor, Gguf


def copy_with_text(file: Gguf, key: str, text: str, out: Path) -> None:
    """Copy the file to `out` with `key` set to `text`, in place of any key of that name."""
    with file.path.open("rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as content:
        cursor, entries = Cursor(content), []
        cursor.numbers("I")
        tensor_count, opening = cursor.count(), content[: cursor.at]
        for _ in range(cursor.count()):
            start = cursor.at
            if cursor.entry()[0] != key:
                entries.append(content[start : cursor.at])
        entries.append(_string(key) + struct.pack("<I", STRING) + _string(text))
        start = cursor.at
        for _ in range(tensor_count):
            cursor.tensor()
        header = b"".join([opening, struct.pack("<Q", len(entries)), *entries, content[start : cursor.at]])
        alignment = file.get("general.alignment", int, ALIGNMENT)
        source.seek(cursor.at + -cursor.at % alignment)
        with out.open("wb") as target:
            target.write(header + bytes(-len(header) % alignment))
            shutil.copyfileobj(source, target)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
