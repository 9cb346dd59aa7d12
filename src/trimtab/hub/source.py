"""A model's files, found by folder or hub name. Reads JSON and headers only, never a tensor."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from safetensors import SafetensorError, safe_open

from trimtab.errors import InputError, reason
from trimtab.terminal import note

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# The files that stay true of a model after it is cut.
COMPANIONS = (
    *("tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "COPYING*", "USE_POLICY*"),
)


@dataclass(frozen=True)
class Header:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: "BF16"


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    revision: str | None = None  # the hub's commit; a local folder has none

    @property
    def public_name(self) -> str:
        """The name to store in files that may be shared: never a whole local path."""
        return self.name if self.revision else self.folder.resolve().name

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files, or nothing if it has no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({reason(error)}); restore it or download it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} does not hold a JSON object; restore it or download it again.")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def headers(self) -> dict[str, Header]:
        if self.revision:
            _download(self.name, ["model*.safetensors", INDEX], self.revision)
        shards = sorted(set(self.read_json(INDEX).get("weight_map", {}).values()))
        if (self.folder / WEIGHTS).exists():
            shards = [WEIGHTS]
        if not shards:
            raise InputError(f"{self.name} has no {WEIGHTS}; load it in transformers and save it as safetensors.")
        return {name: header for shard in shards for name, header in _read_headers(self.folder / shard).items()}

    @property
    def weight_files(self) -> list[Path]:
        return sorted({header.file for header in self.headers.values()})

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart without reading them whole: SHA-256 of 4 KB from 256 places in each weights file."""
        digest = hashlib.sha256()
        for path in self.weight_files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(4096, size // 256)):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()


def find_model(model: str) -> Source:
    """A folder, or else a hub name, whose weights are downloaded only when their headers are asked for."""
    path = Path(model).expanduser()
    if path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        source = Source(model, path)
    else:
        folder = _download(model, ["config.json", "README.md", *COMPANIONS])
        source = Source(model, folder, revision=folder.name)
    if not (source.folder / "config.json").is_file():
        raise InputError(f"{model} is not a folder with a config.json; name a Hugging Face model's folder or hub name.")
    return source


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except IncompleteSnapshotError as error:
        note(f"The hub cannot be reached, so only the cached files of {name} are used; its licence may be missing.")
        return Path(error.snapshot_path)
    except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
        raise InputError(
            f"{name} is not a folder, and the hub did not provide it ({reason(error)}); "
            "check the name, your connection and, for a gated model, your login."
        ) from None


def _read_headers(path: Path) -> dict[str, Header]:
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: Header(path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({reason(error)}); restore it or download it again.") from None
