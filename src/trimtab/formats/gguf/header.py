"""Reads and checks a GGUF's metadata and the places of its tensors. `gguf.GGUFReader` would take seconds."""

import hashlib
import math
import mmap
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from trimtab.errors import InputError
from trimtab.formats.gguf.types import block_of, stored_bytes
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.paths import Stamp, stamp_of

T = TypeVar("T")

MAGIC = b"GGUF"
VERSIONS = (2, 3)
NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # a value's type, as `struct` spells it
STRING = 8
ARRAY = 9
MOST_DIMENSIONS = 4
MOST_ITEMS = 1 << 22  # in an array. The largest vocabularies have under a million merges
ALIGNMENT = 32
PARTS = {"embedding": r"token_embd\.", "head": r"^output\.", "norms and routers": "norm|gate_inp|probs_b"}
PARTS |= {"attention": "attn_", "recurrences": "ssm_|shortconv", "experts": "_exps", "MLPs": "ffn_"}
PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")  # the name of a split GGUF's file
AGAIN = "download or export it again."
BUFFER_BYTES = 1 << 20


class HeaderCutShort(InputError):
    """The bytes end before the header does."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in numpy's order, so the last is a row's length
    type: str  # "Q4_0"
    start: int = 0  # in the file
    path: Path = Path()  # the file, which in a split GGUF is one of several

    @property
    def size(self) -> int:
        return stored_bytes(self.type, math.prod(self.shape))

    def rows(self, first: int, count: int) -> "Tensor":
        """Return `count` rows, numbered through any stacked experts. A vector's rows are its numbers."""
        row = self.shape[1:][-1:]
        start = self.start + stored_bytes(self.type, first * math.prod(row))
        return Tensor(self.name, (count, *row), self.type, start, self.path)


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    later_paths: tuple[Path, ...] = ()  # a split GGUF's files after the first
    stamps: tuple[Stamp, ...] = field(default=(), compare=False)  # of its files, as they were when it was read

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path, *self.later_paths

    @property
    def size(self) -> int:
        """Return the bytes that its files take on disk."""
        return sum(path.stat().st_size for path in self.paths)

    def sha256(self) -> str:
        """Hash its files, end to end."""
        digest = hashlib.sha256()
        for path in self.paths:
            with path.open("rb") as file:
                while block := file.read(BUFFER_BYTES):
                    digest.update(block)
        return digest.hexdigest()

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a metadata value of the given type. With no default, the key is required."""
        value = self.metadata.get(key, default)
        if type(value) is not kind:
            raise self.damaged(f"{key} is missing" if value is None else f"{key} is not of type {kind.__name__}")
        return value

    def bytes_by_part(self) -> dict[str, tuple[int, int]]:
        """Return the bytes and the weights of each part of the model, the largest first."""
        starts = {
            path: [tensor.start for tensor in self.tensors.values() if tensor.path == path] for path in self.paths
        }
        parts = {"tokenizer and header": (sum(min(own or [path.stat().st_size]) for path, own in starts.items()), 0)}
        for name, tensor in self.tensors.items():
            part = next((part for part, pattern in PARTS.items() if re.search(pattern, name)), "other tensors")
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


def read_part(path: Path) -> Gguf:
    """Read one file by itself, even if it is a part of a split GGUF."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; name a GGUF, a checkpoint's folder or a hub name.")
    stamp = stamp_of(path)
    if not stamp.size:  # which cannot be mapped
        return parse_part(path, b"", 0)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return replace(parse_part(path, content, stamp.size), stamps=(stamp,))


def parse_part(path: Path, content: mmap.mmap | bytes, size: int) -> Gguf:
    """Parse a file of `size` bytes from its first ones."""
    if content[: len(MAGIC)] != MAGIC:
        reject_lfs_pointer(path)
        raise InputError(f"{path} is not a GGUF; name a GGUF, a checkpoint's folder or a hub name.")
    try:
        return _parse(path, Cursor(content), size)
    except (struct.error, OverflowError):
        raise HeaderCutShort(f"{path} is cut short, inside its header; {AGAIN}") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {error}; {AGAIN}") from None


def part_paths(path: Path) -> list[Path]:
    """Return the files that go with NAME-00001-of-00003.gguf, itself among them. Any other name stands alone."""
    found = PART.fullmatch(path.name)
    if not found:
        return [path]
    numbers = range(1, max(int(found["count"]), 1) + 1)
    return [path.with_name(f"{found['stem']}-{number:05}-of-{found['count']}.gguf") for number in numbers]


def read_gguf(path: Path, read: Callable[[Path], Gguf] = read_part) -> Gguf:
    """Read a GGUF's header, through `read`. Any part of a split one stands for the whole."""
    named = read(path)
    count = named.get("split.count", int, 1)
    if count <= 1:
        return named
    paths = part_paths(path)
    if len(paths) != count:
        cure = f"keep them in one folder, named like NAME-00001-of-{count:05}.gguf"
        raise InputError(f"{path} is one of the {count} parts of a split GGUF; {cure}.")
    try:
        parts = [named if part == path else read(part) for part in paths]
    except InputError as error:
        raise InputError(f"{path.name} is one of the {count} parts of a split GGUF, and needs all. {error}") from None
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    for number, part in enumerate(parts):
        if (part.get("split.no", int), part.get("split.count", int)) != (number, count):
            raise part.damaged(f"it is not part {number + 1} of {count}, as its name says")
    if not len(tensors) == sum(len(part.tensors) for part in parts) == parts[0].get("split.tensors.count", int):
        raise parts[0].damaged("its parts do not hold each tensor once, so they are not from one split")
    return Gguf(
        paths[0], parts[0].metadata, tensors, tuple(paths[1:]), tuple(stamp for part in parts for stamp in part.stamps)
    )


class Cursor:
    def __init__(self, content: mmap.mmap | bytes) -> None:
        self.content = content
        self.at = len(MAGIC)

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
        content = self.content
        size = len(content)
        at = self.at
        length_at = struct.Struct("<Q").unpack_from
        found = []
        for _ in range(count):  # the header's time goes here
            start = at + 8
            at = start + length_at(content, at)[0]
            if at > size:
                raise OverflowError
            found.append(content[start:at].decode("utf-8", "replace"))
        self.at = at
        return found

    def values(self, kind: int, count: int) -> list[Any]:
        if kind != STRING and kind not in NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return self.strings(count) if kind == STRING else list(self.numbers(NUMBERS[kind], count))

    def entry(self) -> tuple[str, Any]:
        [key] = self.strings(1)
        [kind] = self.numbers("I")
        return key, self.values(self.numbers("I")[0], self.count()) if kind == ARRAY else self.values(kind, 1)[0]

    def tensor(self) -> Tensor:
        [name] = self.strings(1)
        [rank] = self.numbers("I")
        if not 1 <= rank <= MOST_DIMENSIONS:
            raise ValueError(f"{name[:64]} has {rank} dimensions")
        shape = self.numbers("Q", rank)[::-1]
        block = block_of(self.numbers("I")[0])
        if shape[-1] % block.weights:
            raise ValueError(f"{name[:64]}'s rows are not whole {block.type} blocks")
        return Tensor(name, shape, block.type, *self.numbers("Q"))


def _parse(path: Path, cursor: Cursor, size: int) -> Gguf:
    [version] = cursor.numbers("I")
    if version not in VERSIONS:
        raise InputError(
            f"{path} is GGUF version {version}, or big-endian; use a little-endian file of version 2 or 3."
        )
    tensor_count = cursor.count()
    entry_count = cursor.count()
    metadata = dict(cursor.entry() for _ in range(entry_count))
    if metadata.get("general.type") == "adapter":
        cure = "name the adapter's own folder, or merge the two GGUFs with `llama-export-lora`"
        raise InputError(f"{path} is a LoRA adapter, and not a model; {cure}.")
    listed = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is not a positive number")
    start = end = cursor.at + -cursor.at % alignment
    tensors = {}
    for tensor in sorted(listed, key=lambda tensor: tensor.start):
        if tensor.name in tensors or tensor.start % alignment or start + tensor.start < end:
            raise ValueError(f"{tensor.name[:64]} is listed twice, misaligned or on top of another tensor")
        tensors[tensor.name] = replace(tensor, start=start + tensor.start, path=path)
        end = start + tensor.start + tensor.size
    if listed and end > size:
        raise InputError(f"{path} is cut short: it has {size:,} of its {end:,} bytes; {AGAIN}")
    return Gguf(path, metadata, tensors)


def padded_bytes(type: str, shape: tuple[int, ...]) -> int:
    size = stored_bytes(type, math.prod(shape))
    return size + -size % ALIGNMENT
