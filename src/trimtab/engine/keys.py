"""Reads the keys under a GGUF's architecture, and refuses a value of the wrong type or range."""

from typing import Any

from trimtab.engine.core import lib
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.models.families import ARCHITECTURES

# The most of each count. They keep the core's sizes inside an int, and a head inside its buffers.
MOST = {"block_count": 1024, "expert_count": 4096, "expert_used_count": 256, "embedding_length_per_layer_input": 4096}
MOST |= dict.fromkeys(("context_length", "rope.scaling.original_context_length"), 1 << 30)
MOST |= dict.fromkeys(
    ("attention.head_count", "attention.head_count_kv", "ssm.group_count", "ssm.time_step_rank"), 1024
)
MOST |= dict.fromkeys(("attention.key_length", "attention.key_length_swa", "ssm.state_size"), lib.LONGEST_HEAD)
MOST |= dict.fromkeys(("ssm.conv_kernel", "shortconv.l_cache"), 64)
MOST_OF_ANY = 1 << 20
PARTICULAR_KEYS = {key for architecture in ARCHITECTURES.values() for key in architecture.traits.keys}


class Keys:
    def __init__(self, file: Gguf) -> None:
        self.file = file
        self.name = file.get("general.architecture", str)
        missing = ARCHITECTURES[self.name].engine_lacks if self.name in ARCHITECTURES else None
        if missing:
            raise InputError(f"{file.path} is {self.name}, for which the engine lacks {missing}; llama.cpp runs it.")
        if self.name not in ARCHITECTURES:
            known = ", ".join(name for name, architecture in ARCHITECTURES.items() if not architecture.engine_lacks)
            name = self.name[:40]
            raise InputError(f"{file.path} has the architecture {name!r}, which is not supported; use {known}.")
        self.traits = ARCHITECTURES[self.name].traits

    def raw(self, key: str, default: Any = None) -> Any:
        if key in PARTICULAR_KEYS and key not in self.traits.keys:
            return default
        return self.file.metadata.get(f"{self.name}.{key}", default)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.raw(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # one for each layer
            value = value[0]
        return self._checked(key, value, least)

    def counts(self, key: str, depth: int, default: int | None = None, least: int = 1) -> list[int]:
        """Return a count for each layer."""
        if key not in self.traits.by_layer or not isinstance(self.raw(key), list):
            return [self.count(key, default, least)] * depth
        return [self._checked(key, value, least) for value in self._listed(key, depth)]

    def flags(self, key: str, depth: int) -> list[bool] | None:
        """Return a flag for each layer, if the key is a list."""
        return list(map(bool, self._listed(key, depth))) if isinstance(self.raw(key), list) else None

    def flag(self, key: str, default: bool) -> bool:
        value = self.raw(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key)
        return value

    def scale(self, key: str, default: float | None = None) -> float:
        """Return a positive number. Zero stands for the default."""
        value = self.raw(key) or default
        if not isinstance(value, float) or not (value == default or 1e-30 < value < 1e30):
            raise self.invalid(key)
        return value

    def refuse_if(self, key: str, is_wrong: object) -> None:
        if is_wrong:
            raise self.invalid(key)

    def invalid(self, key: str) -> InputError:
        return self.file.damaged(f"{self.name}.{key} is {str(self.raw(key, 'missing'))[:40]}, which cannot be run")

    def _checked(self, key: str, value: Any, least: int) -> int:
        if type(value) is not int or not least <= value <= MOST.get(key, MOST_OF_ANY):
            raise self.invalid(key)
        return value

    def _listed(self, key: str, depth: int) -> list[Any]:
        """Return a list's entries for the layers that are run. It may have more, for draft layers."""
        values: list[Any] = self.raw(key)
        self.refuse_if(key, len(values) not in (depth, self.count("block_count")) or isinstance(values[0], str))
        return values[:depth]
