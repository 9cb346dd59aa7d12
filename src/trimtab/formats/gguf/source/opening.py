"""Finds a GGUF that is fit to be a source, and gives it the small files of a checkpoint."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from trimtab.errors import InputError, reason
from trimtab.formats.gguf.digest import check_digest
from trimtab.formats.gguf.header import PART, Gguf
from trimtab.formats.gguf.names import is_matrix, is_routed
from trimtab.formats.gguf.source.config import FAMILIES, config_of
from trimtab.formats.gguf.source.settings import Settings
from trimtab.formats.gguf.source.tokenizer import tokenizer_files
from trimtab.formats.gguf.source.weights import Unlike, weight_headers
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.card import LICENCE_KEYS
from trimtab.models.gguf_source import find_gguf, finer_sibling, is_gguf
from trimtab.models.provenance import FORMAT_VERSION, seen_records
from trimtab.models.shards import Header
from trimtab.models.source import RECORD, Source, find_model
from trimtab.system.caches import cache_entry
from trimtab.system.locks import InUse, folder_in_use
from trimtab.system.partials import scratch_folder

FINE_TYPES = ("BF16", "F16", "F32", "Q8_0")  # the best first
TAG = re.compile(rf"[-._]({'|'.join(FINE_TYPES)})$", re.IGNORECASE)
CARRIED = ("tokenizer.", "general.sampling.")


@dataclass(frozen=True, kw_only=True)
class GgufSource(Source):
    """Its `folder` has the config and the tokenizer, and no weights."""

    file: Gguf = field(compare=False)
    weights: dict[str, Header] = field(compare=False)
    mark: InUse = field(compare=False)  # which keeps the folder in the cache

    @property
    def public_name(self) -> str:
        return TAG.sub("", Path(PART.sub(r"\g<stem>.gguf", self.file.path.name)).stem)

    @property
    def tokenizer_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self.file.metadata.items() if key.startswith(CARRIED) and value != []}

    @property
    def headers(self) -> dict[str, Header]:
        return self.weights

    def is_in(self, type: str) -> bool:
        """Say whether all of its matrices have this type."""
        return all(tensor.type == type for name, tensor in self.file.tensors.items() if is_matrix(name, tensor.shape))

    def may_hold(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.weights)

    @property
    def weight_files(self) -> list[Path]:
        return list(self.file.paths)

    @property
    def weight_bytes(self) -> int:
        """Return the bytes that the decoded tensors take."""
        return sum(header.size for header in self.weights.values())

    @property
    def given_bytes(self) -> int:
        return self.file.size


def find_any_model(name: str) -> Source:
    """Find a checkpoint, an adapter on its base, or a GGUF."""
    return _open_gguf(name) if is_gguf(name) else find_model(name)


def _open_gguf(name: str) -> GgufSource:
    file = find_gguf(name, partial(_check, name), FINE_TYPES)
    _check(name, file)
    check_digest(file)
    try:
        settings = Settings(file)
        config = config_of(settings)
        unread = settings.unread()
        if unread:
            raise Unlike(f"transformers' model has no setting for its {min(unread)}")
        folder, mark = _cached_folder(_small_files(file, config))
        weights = weight_headers(file, Checkpoint(Source(name, folder)))
    except Exception as error:  # a file's keys can be of any type, and transformers refuses a config in many ways
        if isinstance(error, InputError | OSError) and not isinstance(error, Unlike):
            raise
        raise InputError(f"{name} cannot be a source ({reason(error)}); name {_original(file)}.") from None
    return GgufSource(name, folder, file=file, weights=weights, mark=mark)


def _check(name: str, file: Gguf) -> None:
    """Refuse what the header alone rules out, and so before a download."""
    architecture = file.get("general.architecture", str)
    if architecture not in FAMILIES:
        raise InputError(
            f"{name} has the architecture {architecture[:40]!r}, which is not read from a GGUF; "
            f"name {_original(file)}, or use one of {', '.join(FAMILIES)}."
        )
    coarse = [
        tensor.type
        for tensor in file.tensors.values()
        if tensor.type not in FINE_TYPES and not _is_as_released(architecture, tensor.name, tensor.type)
    ]
    if coarse:
        better = finer_sibling(name, FINE_TYPES) or f"a BF16, F16 or Q8_0 file of it, or {_original(file)}"
        raise InputError(
            f"{name} is quantized to {max(set(coarse), key=coarse.count)} already, and a second loss would add to that "
            f"one; name {better}."
        )


def _is_as_released(architecture: str, name: str, type: str) -> bool:
    return architecture == "gpt-oss" and is_routed(name) and type == "MXFP4"


def _original(file: Gguf) -> str:
    """Say where the model came from. A fine-tune's `base_model` is another model, unless trimtab wrote the key."""
    owner = file.metadata.get("general.base_model.0.organization")
    if owner and "trimtab.format_version" in file.metadata:
        return f"{owner}/{file.metadata.get('general.base_model.0.name')}, which it was made from"
    return "the checkpoint that it was made from"


def _small_files(file: Gguf, config: dict[str, Any]) -> dict[str, str]:
    licence = {key: file.metadata.get(f"general.{key.replace('_', '.')}") for key in LICENCE_KEYS}
    record = {"format_version": FORMAT_VERSION, "calibration_records": sorted(seen_records(file))}
    return tokenizer_files(file) | {
        "config.json": json.dumps(config, indent=2),
        "README.md": f"---\n{yaml.safe_dump(licence)}---\n",
        RECORD: json.dumps(record),
    }


def _cached_folder(files: dict[str, str]) -> tuple[Path, InUse]:
    folder = cache_entry("sources", hashlib.sha256(json.dumps(files).encode()).hexdigest())
    mark = folder_in_use(folder)
    for name, text in files.items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            with scratch_folder(folder) as work:
                (work / "file").write_text(text, encoding="utf-8")
                (work / "file").replace(folder / name)
    return folder, mark
