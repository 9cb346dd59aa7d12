"""Opens a decider, whichever form it is in. torch is imported only for a checkpoint."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from trimtab.decider.decider import Decider
from trimtab.decider.head import HEAD, SETTINGS_KEY, Head, States
from trimtab.errors import InputError, needs_extra
from trimtab.formats.gguf.header import Gguf
from trimtab.models.gguf_source import find_gguf, is_gguf, peek_gguf
from trimtab.models.source import KEV_ADAPTER, KEV_HEAD, Source, find_source
from trimtab.system.machine import cores
from trimtab.system.paths import expanded, file_sha256
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from trimtab.decider.device.bundle import Bundle
    from trimtab.engine.model import Engine

Form = Literal["checkpoint", "gguf", "bundle"]
HUB_FILES = ("*.tflite", "*head*", "tokenizer/*", "manifest.json", "adapter_config.json", KEV_ADAPTER)


class EngineBackbone:
    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.context = engine.context
        self.hidden = engine.hparams.hidden
        self.vocabulary = engine.hparams.vocabulary

    def states(self, rows: Sequence[Sequence[int]], shared: int = 0) -> Iterator[States]:
        cache = self.engine.cache
        for row in rows:
            self.engine.feed(cache.rewind_for(row[: shared + 1])[:-1])
            if shared:
                cache.checkpoint()
            yield self.engine.feed(row[len(cache) :])


def form_of(name: str) -> Form | None:
    """Return the form that a decider is stored in, or None for a model with no head."""
    if expanded(name).suffix == ".tflite":
        raise InputError(f"{name} is one file of a bundle; name its folder.")
    if is_gguf(name):
        return "gguf" if SETTINGS_KEY in peek_gguf(name).metadata else None
    folder = find_source(name).folder
    if not folder.exists():
        raise InputError(f"{name} does not exist; name a folder, a file or a hub name.")
    if not (folder / "config.json").exists():  # a model's repository may hold graphs of other kinds
        folder = find_source(name, *HUB_FILES).folder
    if not (folder / "config.json").exists() and any(folder.glob("*.tflite")):
        return "bundle"
    return "checkpoint" if (folder / HEAD).exists() or (folder / KEV_HEAD).exists() else None


def open_decider(name: str, device: str = "cpu", threads: int | None = None, context: int | None = None) -> Decider:
    form = form_of(name)
    if form is None:
        raise InputError(f"{name} is not a model with a pointer head; name what `trimtab decide train` wrote.")
    if form == "checkpoint":
        return open_checkpoint(find_checkpoint(name), device, threads)
    if device not in ("cpu", "auto"):
        raise InputError(f"--device is for a checkpoint, and {name} runs on the CPU; leave it out.")
    if form == "gguf":
        return _open_gguf(find_gguf(name), threads, context)
    bundle = open_bundle(name, threads=threads)
    bundle.check(strictly=True)
    return bundle.decider


def open_bundle(name: str, accelerator: str = "cpu", precision: str = "fp32", threads: int | None = None) -> "Bundle":
    with needs_extra("litert"):
        from trimtab.decider.device.bundle import Bundle
        from trimtab.decider.device.host import Accelerator
    return Bundle(find_source(name, *HUB_FILES), Accelerator(accelerator, precision, threads or cores()))


def find_checkpoint(name: str) -> Source:
    if form_of(name) != "checkpoint":
        raise InputError(f"{name} is not a checkpoint with a pointer head; name what `trimtab decide train` wrote.")
    return find_source(name)


def find_exported(bundle: "Bundle") -> Source:
    """Return the checkpoint that a bundle was made from, if it is unchanged and where the manifest says."""
    manifest = bundle.manifest
    if manifest:
        beside = bundle.source.folder.resolve() / manifest.source
        with suppress(InputError):
            source = find_checkpoint(str(beside) if manifest.source.startswith(".") else manifest.source)
            if fingerprint(source) == manifest.source_fingerprint:
                return source
    raise InputError(f"The checkpoint that {bundle.source.name} was made from was not found; name it with --model.")


def open_checkpoint(source: Source, device: str, threads: int | None = None) -> Decider:
    """Load a decider in transformers, in float32."""
    import torch

    from trimtab.decider.backbone import TransformersBackbone, load_whole
    from trimtab.decider.kev import load_kev
    from trimtab.formats.safetensors.reader import Checkpoint
    from trimtab.layerwise.devices import find_device

    if threads:
        torch.set_num_threads(threads)
    tokenizer = Tokenizer(source)
    place = find_device(device)
    if (source.folder / HEAD).exists():
        head = Head.read(source.folder / HEAD)
        model = load_whole(Checkpoint(source), place)
    else:
        model, head = load_kev(source, tokenizer, place)
    return Decider(source.name, TransformersBackbone(model), head, tokenizer.encode_piece)


def deciding_files(source: Source) -> list[Path]:
    """Return the files, besides the model's weights, that decide a checkpoint's answers."""
    names = [HEAD, "head.json", KEV_HEAD, KEV_ADAPTER, "adapter_config.json", "config.json", "tokenizer.json"]
    return [source.folder / name for name in names if (source.folder / name).is_file()]


def fingerprint(source: Source) -> str:
    weights = source.fingerprint if source.config else ""
    return hashlib.sha256("".join([weights, *map(file_sha256, deciding_files(source))]).encode()).hexdigest()


def _open_gguf(file: Gguf, threads: int | None, context: int | None) -> Decider:
    from trimtab.engine.gguf_model import GgufModel
    from trimtab.engine.model import Engine

    head = Head.from_metadata(file.path, file.metadata)
    tokenizer = GgufTokenizer(file)
    backbone = EngineBackbone(Engine(GgufModel(file), threads, context))
    return Decider(str(file.path), backbone, head, tokenizer.encode_piece)
