"""Reads and checks a GGUF's metadata and the places of its tensors. `gguf.GGUFReader` would take seconds."""

import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trimtab.errors import InputError
from trimtab.gguf.types import block_of, stored_bytes
from trimtab.paths import expanded

T = TypeVar("T")

MAGIC = b"GGUF"
VERSIONS = (2, 3)
NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # a value's type, as `struct` spells it
STRING, ARRAY = 8, 9
MOST_DIMENSIONS = 4
MOST_ITEMS = 1 << 22  # in an array. The largest vocabularies have under a million merges
ALIGNMENT = 32
PARTS = {"embedding": "^token_embd", "head": r"^output\.", "attention": r"attn_(q|k|v|output)\."}
PARTS |= {"experts": "_exps", "MLPs": r"ffn_(gate|up|down)\."}
AGAIN = "download or export it again."


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in numpy's order, so the last is a row's length
    type: str  # "Q4_0"
    start: int = 0  # in the file

    @property
    def size(self) -> int:
        return stored_bytes(self.type, math.prod(self.shape))

    def rows(self, first: int, count: int) -> "Tensor":
        """Return `count` rows, numbered through any stacked experts. A vector's rows are its numbers."""
        row = self.shape[1:][-1:]
        return Tensor(self.name, (count, *row), self.type, self.start + stored_bytes(self.type, first * math.prod(row)))


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a metadata value of the given type. With no default, the key is required."""
        value = self.metadata.get(key, default)
        if type(value) is not kind:
            raise self.damaged(f"{key} is missing" if value is None else f"{key} is not of type {kind.__name__}")
        return value

    def bytes_by_part(self) -> dict[str, tuple[int, int]]:
        """Return the bytes and the weights of each part of the model, the largest first."""
        parts = {"tokenizer and header": (min(tensor.start for tensor in self.tensors.values()), 0)}
        for name, tensor in self.tensors.items():
            part = next((part for part, pattern in PARTS.items() if re.search(pattern, name)), "norms and routers")
            size, weights = parts.get(part, (0, 0))
            parts[part] = size + tensor.size, weights + math.prod(tensor.shape)
        return dict(sorted(parts.items(), key=lambda item: -item[1][0]))

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise self.damaged(f"{key} is not an array of {kind.__name__}")
        return values

    def damaged(self, how: str) -> InputError:
        return InputError(f"{self.path} is damaged: {how}; {AGAIN}")


def is_gguf(model: str) -> bool:
    """Say whether a MODEL argument means a GGUF. Any file does: Ollama's have no suffix."""
    path = expanded(model)
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def read_gguf(path: Path) -> Gguf:
    if not path.is_file():
        raise InputError(f"{path} is not a file; name a GGUF, a checkpoint's folder or a hub name.")
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise InputError(f"{path} is not a GGUF; name a GGUF, a checkpoint's folder or a hub name.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                return _parse(path, Cursor(content))
            except (struct.error, OverflowError):
                raise InputError(f"{path} is cut short, inside its header; {AGAIN}") from None
            except ValueError as error:
                raise InputError(f"{path} cannot be read: {error}; {AGAIN}") from None


class Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.at = content, len(MAGIC)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self.content, self.at)
        self.at += count * struct.calcsize(f"<{code}")
        return values

    def count(self) -> int:
        [count] = self.numbers("Q")
        if count > MOST_ITEMS:
            raise ValueError(f"its header counts {count:,} of something")
        return count

    def strings(self, count: int) -> list[str]:
        content, at, length_at, found = self.content, self.at, struct.Struct("<Q").unpack_from, []
        for _ in range(count):  # the header's time goes here
            start = at + 8
            at = start + length_at(content, at)[0]
            if at > len(content):
                raise OverflowError
            found.append(content[start:at].decode(errors="replace"))
        self.at = at
        return found

    def values(self, kind: int, count: int) -> list[Any]:
        if kind != STRING and kind not in NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return self.strings(count) if kind == STRING else list(self.numbers(NUMBERS[kind], count))

    def entry(self) -> tuple[str, Any]:
        [key], [kind] = self.strings(1), self.numbers("I")
        return key, self.values(self.numbers("I")[0], self.count()) if kind == ARRAY else self.values(kind, 1)[0]

    def tensor(self) -> Tensor:
        [name], [rank] = self.strings(1), self.numbers("I")
        if not 1 <= rank <= MOST_DIMENSIONS:
            raise ValueError(f"{name[:64]} has {rank} dimensions")
        shape, block = self.numbers("Q", rank)[::-1], block_of(self.numbers("I")[0])
        if shape[-1] % block.weights:
            raise ValueError(f"{name[:64]}'s rows are not whole {block.type} blocks")
        return Tensor(name, shape, block.type, *self.numbers("Q"))


def _parse(path: Path, cursor: Cursor) -> Gguf:
    [version] = cursor.numbers("I")
    if version not in VERSIONS:
        raise InputError(
            f"{path} is GGUF version {version}, or big-endian; use a little-endian file of version 2 or 3."
        )
    tensor_count, entry_count = cursor.count(), cursor.count()
    metadata = dict(cursor.entry() for _ in range(entry_count))
    listed = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is not a positive number")
    start = end = cursor.at + -cursor.at % alignment
    tensors = {}
    for one in sorted(listed, key=lambda one: one.start):
        if one.name in tensors or one.start % alignment or start + one.start < end:
            raise ValueError(f"{one.name[:64]} is listed twice, misaligned or on top of another tensor")
        tensors[one.name] = Tensor(one.name, one.shape, one.type, start + one.start)
        end = start + one.start + one.size
    if listed and end > len(cursor.content):
        raise InputError(f"{path} is cut short: it has {len(cursor.content):,} of its {end:,} bytes; {AGAIN}")
    return Gguf(path, metadata, tensors)
