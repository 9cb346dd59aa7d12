"""Finds a model's files by folder or hub name. It reads JSON and safetensors headers, and never a tensor."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trimtab.errors import InputError, reason
from trimtab.paths import expanded
from trimtab.terminal import note

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
QUANTIZATION = "hf_quant_config.json"  # ModelOpt's
KEV_HEAD, KEV_ADAPTER = "head.pt", "adapter_model.safetensors"
LICENCES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "COPYING*", "USE_POLICY*")
# The files that stay true of a model after it is cut.
COMPANIONS = (
    *("tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("*processor_config.json", QUANTIZATION, "configuration_*.py", "modeling_*.py", "tokenization_*.py"),
    "encoding/*.py",  # what DeepSeek V4 has in place of a chat template
    *LICENCES,
)


@dataclass(frozen=True)
class Header:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: "BF16"
    start: int  # where its bytes are in the file
    size: int


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    revision: str | None = None  # the hub's commit; a local folder has none
    changed: Mapping[str, dict[str, Any]] = field(
        default_factory=dict, compare=False
    )  # JSON files as a cut leaves them

    @property
    def public_name(self) -> str:
        """Return the name to store in files that may be shared, which is never a whole local path."""
        return self.name if self.revision else self.folder.resolve().name

    def read_json(self, name: str) -> dict[str, Any]:
        """Return one of the model's JSON files, or an empty dict if it has no such file."""
        if name in self.changed:
            return self.changed[name]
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
            _download(self.name, [WEIGHTS, INDEX], self.revision, quiet=False)
        shards = sorted(set(self.read_json(INDEX).get("weight_map", {}).values()))
        if (self.folder / WEIGHTS).exists():
            shards = [WEIGHTS]
        elif shards and self.revision:
            _download(self.name, shards, self.revision, quiet=False)
        if not shards:
            raise InputError(f"{self.name} has no {WEIGHTS}; load it in transformers and save it as safetensors.")
        return {name: header for shard in shards for name, header in read_headers(self.folder / shard).items()}

    @property
    def weight_files(self) -> list[Path]:
        return sorted({header.file for header in self.headers.values()})

    @cached_property
    def fingerprint(self) -> str:
        """Tell models apart without reading them whole, by the SHA-256 of 4 KB from 256 places in each shard."""
        digest = hashlib.sha256()
        for path in self.weight_files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(4096, size // 256)):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()

    @property
    def stamp(self) -> str | list[int]:
        """Return a value that changes whenever the weights do, even in bytes that the fingerprint skips."""
        return self.revision or [file.stat().st_mtime_ns for file in self.weight_files]


def find_model(model: str, revision: str | None = None) -> Source:
    """Find a folder, or else a hub name, whose weights are downloaded only when their headers are asked for."""
    source = find_source(model, revision=revision)
    if not (source.folder / "config.json").is_file():
        raise InputError(f"{model} is not a folder with a config.json; name a Hugging Face model's folder or hub name.")
    return source


def find_source(name: str, *patterns: str, revision: str | None = None) -> Source:
    """Find a folder, or download a hub model's small files and any that match the patterns."""
    path = expanded(name)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        return Source(name, path)
    folder = _download(name, ["config.json", "README.md", "head.*", *COMPANIONS, *patterns], revision)
    return Source(name, folder, revision=folder.name)


def _download(name: str, patterns: list[str], revision: str | None = None, quiet: bool = True) -> Path:
    # These take a fifth of a second to import, which running a GGUF should not pay.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except IncompleteSnapshotError as error:
        note(f"The hub cannot be reached, so only the cached files of {name} are used; its licence may be missing.")
        return Path(error.snapshot_path)
    except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
        raise InputError(
            f"{name} is not a folder, and the hub did not provide it ({reason(error)}); "
            "check the name, your connection and, for a gated model, your login."
        ) from None


def read_headers(path: Path) -> dict[str, Header]:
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
