"""The digest that a GGUF of ours carries of its tensors: a CRC-32 of its layout, and then one of each tensor.

Other tools copy the key to tensors that it does not describe. The layout tells those files from damaged ones: it has
the order of the keys and of the tensors, which llama-quantize changes even where it keeps every type. A split keeps
both, and so does a key that is added at the end.
"""

import itertools
import json
import mmap
import struct
import zlib
from pathlib import Path

from trimtab.errors import InputError
from trimtab.formats.gguf.header import AGAIN, BUFFER_BYTES, STRING, Gguf, Tensor, read_gguf
from trimtab.system.progress import counted
from trimtab.system.terminal import note

KEY = "trimtab.tensor_digest"
DIGITS = 8  # of a CRC-32, in hex


def blank_digest(tensors: int) -> str:
    """Return what holds the digest's place in a header until the file is sealed."""
    return "0" * DIGITS * (1 + tensors)


def seal(path: Path) -> None:
    """Write the digest of a finished file's tensors into its header. Call it again after changing any of them."""
    file = read_gguf(path)
    digest = _layout(file) + "".join(map(_crc, file.tensors.values()))
    before = KEY.encode() + struct.pack("<IQ", STRING, len(digest))
    with path.open("r+b") as target, mmap.mmap(target.fileno(), 0) as content:
        start = content.find(before + file.get(KEY, str).encode()) + len(before)
        content[start : start + len(digest)] = digest.encode()


def check_digest(file: Gguf) -> None:
    """Read every tensor, and refuse a file in which one has changed since it was sealed."""
    digest = file.get(KEY, str, "")
    if not digest.strip("0"):
        return
    layout, *crcs = (digest[at : at + DIGITS] for at in range(0, len(digest), DIGITS))
    if layout != _layout(file) or len(crcs) != len(file.tensors):
        note(f"Another tool has rewritten {file.path.name}, so its digest no longer applies and is not checked.")
        return
    tensors = counted(file.tensors.values(), f"Checking {file.path.name}", f"/{len(crcs):,} tensors", len(crcs))
    for tensor, crc in zip(tensors, crcs, strict=True):
        if _crc(tensor) != crc:
            raise InputError(f"{tensor.path} is damaged: {tensor.name} does not match the file's digest; {AGAIN}")


def _layout(file: Gguf) -> str:
    keys = list(itertools.takewhile(lambda key: key != KEY, file.metadata))
    tensors = [(tensor.name, tensor.type, tensor.shape) for tensor in file.tensors.values()]
    return f"{zlib.crc32(json.dumps([keys, tensors]).encode()):08x}"


def _crc(tensor: Tensor) -> str:
    crc = 0
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for done in range(0, tensor.size, BUFFER_BYTES):
            crc = zlib.crc32(file.read(min(BUFFER_BYTES, tensor.size - done)), crc)
    return f"{crc:08x}"
