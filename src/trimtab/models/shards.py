"""Reads where the tensors of a safetensors file are, and of their bytes only the last few."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trimtab.errors import InputError, reason
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.zero_tail import check_tail


@dataclass(frozen=True)
class Header:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: "BF16"
    start: int  # where its bytes are in the file
    size: int


def read_headers(path: Path) -> dict[str, Header]:
    reject_lfs_pointer(path)
    headers = unchecked_headers(path)
    check_tail(path, headers, offset_norms=True)  # which only a model's family rules out
    return headers


def unchecked_headers(path: Path) -> dict[str, Header]:
    """Do as `read_headers` for a file whose tensors may be yet to be written."""
    try:
        with safe_open(path, "np"), path.open("rb") as file:  # the library checks the file, but tells no offsets
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({reason(error)}); restore it or download it again.") from None
    entries.pop("__metadata__", None)
    headers = {}
    for name, entry in entries.items():
        start, stop = entry["data_offsets"]
        headers[name] = Header(path, tuple(entry["shape"]), entry["dtype"], 8 + length + start, stop - start)
    return headers
