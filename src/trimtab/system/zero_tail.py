"""Refuses a file of tensors that ends in zeros, as a download leaves it that reserved its room and then stopped.

Some tensors are rightly zero. Those are known by their names, and padding by being a few whole rows or experts.
Where the hub left its checksum of the file, that has the last word.
"""

import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, Protocol

from trimtab.errors import InputError
from trimtab.system.paths import file_sha256
from trimtab.system.terminal import note

ALLOW = "TRIMTAB_ALLOW_ZEROS"
SHA256 = re.compile(r"\b[0-9a-f]{64}\b")
FEW_BYTES = 64  # so many zeros can be chance
LAST_VALUE_BYTES = 8  # of zeros, that may end the row before the padding
FIRST_READ = 4096
LONGEST_READ = 1 << 24

# These match the names of both safetensors and GGUF.
OFTEN_ZERO = re.compile(r"bias|zero_point|qzeros")
NORM = re.compile(r"norm|\bln_")
SCALES = re.compile(r"weight_scale|lora_magnitude")
# LoRA's second factor at its start, an expert that pads, and the output of a layer that was added to change nothing.
MAY_BE_BLANK = re.compile(r"lora_B|lora_embedding_A|\bexperts\.[1-9]|\b(o|down)_proj\.weight$")
PADDING = 1 / 32  # of the neurons, or of any axis but the first
# The share of the first axis that may be zero. In any other tensor, one row may be.
SPARE_ROWS = {
    re.compile(r"\bexperts\.\D|_exps|_linear\.weight|router|\bgate\.weight|ffn_gate_inp|neuron_"): 1,  # by expert
    re.compile(r"embed|embd|lm_head|\bwte\b|^(output|head)\.weight"): 1 / 4,  # by token
    re.compile(r"(up|gate)_proj|ffn_(up|gate)|\.w[13]\."): PADDING,  # by neuron
}


class Placed(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def start(self) -> int: ...
    @property
    def size(self) -> int: ...


def check_tail(path: Path, tensors: Mapping[str, Placed], offset_norms: bool = False) -> None:
    """Read back from the file's end to its last byte that is not zero. `offset_norms` are stored as offsets from 1."""
    with path.open("rb", buffering=0) as file:
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].start):
            zeros = _trailing_zeros(file, tensor)
            if zeros >= FEW_BYTES and not _is_rightly_zero(name, tensor, zeros, offset_norms):
                _refuse_unless_sound(path, f"{'all' if zeros == tensor.size else 'the end'} of {name[:200]}")
                return
            if zeros < tensor.size:
                return


def _refuse_unless_sound(path: Path, zeroed: str) -> None:
    if os.environ.get(ALLOW) == "1":
        return
    checksum = _hubs_checksum(path)
    if checksum and checksum == _sha256(path, path.stat().st_mtime_ns):
        return
    cure = "delete it, and download it again."
    if not checksum:
        cure += f" If it is meant to be so, set {ALLOW}=1."
    raise InputError(
        f"{path} is damaged: it ends in zeros, as an interrupted download does, and they cover {zeroed}; {cure}"
    )


def _hubs_checksum(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256, and a download into a folder notes that beside it."""
    noted = path.parent / ".cache/huggingface/download" / f"{path.name}.metadata"
    found = SHA256.search(noted.read_text(errors="replace") if noted.is_file() else path.resolve().name)
    return found[0] if found else None


@functools.cache
def _sha256(path: Path, modified: int) -> str:
    note(f"{path.name} ends in zeros, so it is checked against the hub's checksum.")
    return file_sha256(path)


def _trailing_zeros(file: BinaryIO, tensor: Placed) -> int:
    left = tensor.size
    step = FIRST_READ
    while left:
        count = min(step, left)
        left -= count
        file.seek(tensor.start + left)
        block = file.read(count)
        if block != bytes(count):
            return tensor.size - left - len(block.rstrip(b"\0"))
        step = min(2 * step, LONGEST_READ)
    return tensor.size


def _is_rightly_zero(name: str, tensor: Placed, zeros: int, offset_norms: bool) -> bool:
    shape = tensor.shape
    is_blank = zeros == tensor.size
    if OFTEN_ZERO.search(name) or (len(shape) < 2 and not (NORM.search(name) or SCALES.search(name))):
        return True
    if is_blank:
        return bool(MAY_BE_BLANK.search(name) or (offset_norms and NORM.search(name)))
    rows = next((share * shape[0] for kind, share in SPARE_ROWS.items() if kind.search(name)), 1)
    for axis, length in enumerate(shape):
        slices, rest = divmod(zeros, tensor.size / math.prod(shape[: axis + 1]))
        if slices <= (PADDING * length if axis else rows) and rest <= LAST_VALUE_BYTES:
            return True
    return False
