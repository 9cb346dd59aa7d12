"""Finds a model's files by folder or hub name. It reads JSON and safetensors headers, and never a tensor."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, reason
from trimtab.models.adapter import FLOAT_BYTES, NAME_THE_BASE, Adapted, Adapter
from trimtab.models.adapter_config import MERGE, AdapterConfig, read_adapter_config
from trimtab.models.hub import Repository, hub_name, open_repository
from trimtab.models.mlx import reject_mlx_layout
from trimtab.models.shards import Header, read_headers
from trimtab.system.caches import cache_entry
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.locks import InUse, folder_in_use
from trimtab.system.partials import scratch_folder
from trimtab.system.paths import expanded
from trimtab.system.terminal import note, note_once

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
QUANTIZATION = "hf_quant_config.json"  # ModelOpt's
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
KEV_HEAD = "head.pt"
KEV_ADAPTER = ADAPTER
RECORD = "trimtab.json"
HEADER_BYTES = 1 << 20  # of a safetensors file, which hold the names of ten thousand tensors
LICENCES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "COPYING*", "USE_POLICY*")
VOCABULARIES = ("tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt")  # what tokenizer.json repeats
TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
# The files that stay true of a model after it is cut.
COMPANIONS = (
    *("tokenizer*.json", "special_tokens_map.json", *VOCABULARIES, *TEMPLATES, "generation_config.json"),
    *("*processor_config.json", QUANTIZATION, "configuration_*.py", "modeling_*.py", "tokenization_*.py"),
    "encoding/*.py",  # what DeepSeek V4 has in place of a chat template
    *LICENCES,
)


class WithBase(str):
    """An adapter's name. It carries what `--base` named to wherever the adapter is opened."""

    base: str

    @classmethod
    def of(cls, name: str, base: str) -> "WithBase":
        joined = cls(name)
        joined.base = base
        return joined


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    revision: str | None = None  # the hub's commit; a local folder has none
    changed: Mapping[str, dict[str, Any]] = field(
        default_factory=dict, compare=False
    )  # JSON files as pruning leaves them
    repository: Repository | None = field(default=None, compare=False)

    @property
    def public_name(self) -> str:
        """Return the name to store in files that may be shared, which is never a whole local path."""
        return self.name if self.revision else os.fsencode(self.folder.resolve().name).decode(errors="replace")

    @property
    def pinned_name(self) -> str:
        """Return the name that finds these very files again."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def tokenizer_keys(self) -> dict[str, Any]:
        """Return the keys that a GGUF of this model is to have, if it came as a GGUF itself."""
        return {}

    def has(self, file: str) -> bool:
        """Say whether the model has a file, which may be still on the hub."""
        return (self.folder / file).exists() or bool(self.repository and file in self.repository.files)

    def files(self, patterns: Iterable[str]) -> dict[str, Path]:
        """Return the files on disk that match, by their names inside the folder."""
        paths = (path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path for path in paths}

    def fetch(self, *files: str) -> None:
        if self.repository:
            self.repository.download(files)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return one of the model's JSON files, or an empty dict if it has no such file."""
        if name in self.changed:
            return self.changed[name]
        path = self.folder / name
        reject_lfs_pointer(path)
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

    def may_hold(self, ending: str) -> bool:
        """Say whether the name of one of its tensors may end so, without downloading the weights."""
        if self.has(INDEX) and not self.has(WEIGHTS):
            self.fetch(INDEX)
            return any(name.endswith(ending) for name in self.read_json(INDEX).get("weight_map", {}))
        if self.repository and self.has(WEIGHTS) and not (self.folder / WEIGHTS).exists():
            opening = self.repository.first_bytes(WEIGHTS, HEADER_BYTES)[0]
            return f'{ending}"'.encode() in opening or int.from_bytes(opening[:8], "little") > len(opening)
        return self.has(WEIGHTS) and any(name.endswith(ending) for name in self.headers)

    @cached_property
    def headers(self) -> dict[str, Header]:
        if self.has(WEIGHTS):
            shards = [WEIGHTS]
        else:
            self.fetch(*filter(self.has, [INDEX]))
            shards = sorted(set(self.read_json(INDEX).get("weight_map", {}).values()))
        if not shards:
            lack = InputError(f"{self.name} has no {WEIGHTS}; load it in transformers and save it as safetensors.")
            raise (self.repository and self.repository.failure) or lack
        self.fetch(*shards)
        headers = {name: header for shard in shards for name, header in read_headers(self.folder / shard).items()}
        reject_mlx_layout(self.name, headers)
        return headers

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
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files)

    @property
    def given_bytes(self) -> int:
        """Return the size that the user knows the model by."""
        return self.weight_bytes

    @property
    def stamp(self) -> str | list[int]:
        """Return a value that changes whenever the weights do, even in bytes that the fingerprint skips."""
        return self.revision or [file.stat().st_mtime_ns for file in self.weight_files]

    @property
    def identity(self) -> object:
        """Return what a cache of these weights is keyed by. A hub's commit says it all, with no download."""
        return self.revision or [self.fingerprint, self.stamp]


@dataclass(frozen=True, kw_only=True)
class AdaptedSource(Source):
    """A LoRA adapter on its base. Its `folder` has the merged model's small files, and no weights."""

    own: Source  # the adapter's own files
    base: Source
    adapter: Adapter = field(compare=False)
    mark: InUse = field(compare=False)  # which keeps the folder in the cache

    @property
    def public_name(self) -> str:
        return self.own.public_name

    @property
    def pinned_name(self) -> str:
        return WithBase.of(self.own.pinned_name, self.base.pinned_name)

    def may_hold(self, ending: str) -> bool:
        return self.base.may_hold(ending)

    @cached_property
    def headers(self) -> dict[str, Header]:
        return self.adapter.apply(self.base.headers)

    @property
    def weight_files(self) -> list[Path]:
        return [*self.base.weight_files, self.own.folder / ADAPTER, self.own.folder / ADAPTER_CONFIG]

    @property
    def weight_bytes(self) -> int:
        """Return the bytes that the merged tensors take."""
        return sum(
            math.prod(header.shape) * FLOAT_BYTES[header.merged_dtype] if isinstance(header, Adapted) else header.size
            for header in self.headers.values()
        )

    @property
    def stamp(self) -> list[int]:
        return [file.stat().st_mtime_ns for file in self.weight_files]

    @property
    def identity(self) -> object:
        return [self.fingerprint, self.stamp]


def find_model(model: str, revision: str | None = None) -> Source:
    """Find a folder, or else a hub name, whose weights are downloaded only when their headers are asked for.

    A LoRA adapter is found together with its base.
    """
    source = find_source(model, revision=revision)
    if not is_adapter(source):
        return _checked(source)
    return _with_base(source, model.base if isinstance(model, WithBase) else None)


def find_source(name: str, *patterns: str, revision: str | None = None) -> Source:
    """Find a folder, or download a hub model's small files and any that match the patterns."""
    named = hub_name(name)
    if not named:
        return Source(name, expanded(name))
    if named.tag:
        raise InputError(f"{name} is a GGUF, and not a checkpoint; name the folder or the hub name that it came from.")
    repository = open_repository(named._replace(revision=named.revision or revision))
    source = Source(repository.name, repository.folder, repository.commit, repository=repository)
    wanted = ["config.json", ADAPTER_CONFIG, RECORD, "README.md", "head.*", *COMPANIONS, *patterns]
    try:
        repository.download(repository.absent(wanted), quiet=True)
    except InputError:
        if repository.absent(["config.json", "tokenizer.json", "model*.safetensors", "adapter_*", *patterns]):
            raise
        note(f"The hub does not give {', '.join(repository.absent(wanted))} now, so {name} is used as it is on disk.")
    return source


def _checked(source: Source) -> Source:
    if (source.folder / "config.json").is_file():
        return source
    raise (source.repository and source.repository.failure) or InputError(
        f"{source.name} is not a folder with a config.json; name a Hugging Face model's folder or hub name."
    )


def is_adapter(source: Source) -> bool:
    """Say whether a folder holds an adapter, alone or beside whole weights."""
    has_tensors = source.has(ADAPTER) or source.has("adapter_model.bin")
    return source.has(ADAPTER_CONFIG) and (has_tensors or not _has_weights(source))


def _has_weights(source: Source) -> bool:
    return source.has(WEIGHTS) or source.has(INDEX)


def _find_base(own: Source, config: AdapterConfig, named: str | None) -> Source:
    what = f"{own.name} is a LoRA adapter"
    name = named or config.base_model_name_or_path
    if _has_weights(own) and not named:
        note_once(
            f"{own.name} holds whole weights and {ADAPTER}, which is merged into them, as in transformers. "
            "If they have it in them already, move the adapter's files out."
        )
        return _checked(own)
    if not name:
        raise InputError(f"{what} that names no base; name its folder or hub name with --base.")
    is_beside = not named and not expanded(name).exists() and (own.folder / name).exists()
    revision = None if named else config.revision
    try:
        base = _checked(find_source(str(own.folder / name) if is_beside else name, revision=revision))
    except InputError as error:
        cure = "" if named else " Name the 16-bit model that it was trained on with --base."
        raise InputError(f"{what}, and its base {name} was not found. {error}{cure}") from None
    if is_adapter(base) and not _has_weights(base):
        raise InputError(f"{what}, and so is its base {name}; {MERGE}.")
    quantization = base.config.get("quantization_config") or {}
    if quantization.get("quant_method") == "bitsandbytes" or quantization.keys() & {"load_in_4bit", "load_in_8bit"}:
        raise InputError(f"{what} whose base, {name}, is quantized by bitsandbytes; {NAME_THE_BASE}.")
    if named:
        note_once(f"{own.name} is merged into {base.name}, which --base names.")
    return base


def _with_base(own: Source, named: str | None) -> AdaptedSource:
    what = f"{own.name} is a LoRA adapter"
    config = read_adapter_config(own.name, own.read_json(ADAPTER_CONFIG))
    base = _find_base(own, config, named)
    if not own.has(ADAPTER):
        lack = InputError(f"{what} with no {ADAPTER}; load it in peft and save it as safetensors.")
        raise (own.repository and own.repository.failure) or lack
    own.fetch(ADAPTER)
    config = config.model_copy(update={"base_model_name_or_path": base.name})
    adapter = Adapter(own.name, config, own.folder / ADAPTER, base.config)
    folder, mark = _linked(_merged_companions(own, base), adapter.merged_config)
    return AdaptedSource(own.name, folder, own.revision, own=own, base=base, adapter=adapter, mark=mark)


def _merged_companions(own: Source, base: Source) -> dict[str, Path]:
    """Return the base's small files, with any tokenizer or chat template of the adapter's in place of its own."""
    has_template = own.files(TEMPLATES) or own.read_json("tokenizer_config.json").get("chat_template")
    stale = base.files([*(VOCABULARIES if own.has("tokenizer.json") else ()), *(TEMPLATES if has_template else ())])
    inherited = {name: path for name, path in base.files(COMPANIONS).items() if name not in stale}
    origin = base.files([*LICENCES, "README.md", RECORD]) | own.files([RECORD])  # its record includes the base's
    return inherited | own.files([*COMPANIONS, "README.md"]) | origin


def _linked(files: Mapping[str, Path], config: Mapping[str, Any]) -> tuple[Path, InUse]:
    """Return a folder in the cache that has this config.json and links to these files, with a mark on it."""
    targets = {name: str(path.resolve()) for name, path in sorted(files.items())}
    text = json.dumps(config, indent=2)
    folder = cache_entry("adapters", hashlib.sha256(json.dumps([targets, text]).encode()).hexdigest())
    mark = folder_in_use(folder)
    for name, target in targets.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(target)
    if not (folder / "config.json").exists():
        with scratch_folder(folder) as work:
            (work / "config.json").write_text(text + "\n")
            (work / "config.json").replace(folder / "config.json")
    return folder, mark
