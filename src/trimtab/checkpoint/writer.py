"""Writes a Hugging Face checkpoint as its layers arrive, holding one shard at most."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from trimtab.checkpoint.layout import Tensors, to_disk
from trimtab.checkpoint.reader import Checkpoint
from trimtab.hub.source import COMPANIONS, INDEX, WEIGHTS, Source

SHARD_BYTES = 150_000_000  # a shard is closed by the layer that takes it past this


def write_weights(original: Checkpoint, layers: Iterable[tuple[int, Tensors]], folder: Path) -> None:
    """Write the original's outer tensors and the given (original index, tensors) layers, renumbered from 0."""
    shards: list[list[str]] = []
    pending: Tensors = {}
    total = 0

    def close_shard() -> None:
        try:
            save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shards.append(list(pending))
        pending.clear()

    for group in _stored_groups(original, layers):
        pending |= {name: tensor.cpu().contiguous() for name, tensor in group.items()}
        total += sum(tensor.nbytes for tensor in group.values())
        if sum(tensor.nbytes for tensor in pending.values()) > SHARD_BYTES:
            close_shard()
    if pending:
        close_shard()
    _name_shards(shards, total, folder)


def write_config(source: Source, config: dict[str, Any], folder: Path) -> None:
    """Write the config, and copy the tokenizer, chat template, licence and generation config."""
    for path in {path for pattern in ("config.json", *COMPANIONS) for path in source.folder.glob(pattern)}:
        if path.is_file():
            target = folder / path.relative_to(source.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
    if config != source.config:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _stored_groups(original: Checkpoint, layers: Iterable[tuple[int, Tensors]]) -> Iterator[Tensors]:
    for new_index, (index, tensors) in enumerate(layers):
        stored = to_disk(tensors, original.family, original.layer_names(index))
        yield {f"{original.layer_prefix}.{new_index}.{name}": tensor for name, tensor in stored.items()}
    for name in original.outer_names():
        yield {name: original.read(name)}


def _name_shards(shards: list[list[str]], total: int, folder: Path) -> None:
    weight_map = {}
    for number, names in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        # safetensors makes its files private, and a server often runs as another user.
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
