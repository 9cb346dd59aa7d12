"""Gates a GGUF on a GPU, or where the engine does not run it: it is decoded into a checkpoint for transformers.

That measures what pruning and quantizing the weights lost. llama.cpp also quantizes activations, which it does not see.
"""

import json
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trimtab.data.rows import Row, RowMaker
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Floats, Prediction
from trimtab.formats.gguf.convert.conversion import CONFIG_KEY, Conversion, plain_config
from trimtab.formats.gguf.convert.restoring import assembled, by_parameter, is_stacked, restored
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.header import Gguf, Tensor
from trimtab.formats.gguf.names import is_matrix
from trimtab.formats.gguf.types import HEAD
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import path_of
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.weight import CPU
from trimtab.formats.safetensors.writer import Shards, write_json
from trimtab.layerwise.footprint import HALF_BYTES
from trimtab.layerwise.loading import Model
from trimtab.layerwise.predictor import CheckpointPredictor, TransformersGenerator
from trimtab.models.provenance import seen_records
from trimtab.models.shards import Header
from trimtab.models.source import Source
from trimtab.system.caches import swept_cache
from trimtab.system.machine import cores
from trimtab.system.outputs import check_room
from trimtab.system.partials import scratch_folder
from trimtab.system.progress import progress
from trimtab.text.gguf_tokenizer import GgufTokenizer

DECODING_THREADS = 4  # each of which holds a layer in float32


def decodes_faithfully(file: Gguf, original: Model) -> bool:
    """Say whether the file's tensors and settings are those of the config that transformers would run it with."""
    try:
        return _conversion_of(file, original, file.path).agrees_with(file)
    except InputError:
        return False


def check_room_to_decode(checkpoint: Checkpoint) -> None:
    check_room(swept_cache() / "decoded", HALF_BYTES * checkpoint.parameters, cure="or set TRIMTAB_CACHE")


class DecodedPredictor(CheckpointPredictor):
    def __init__(self, file: Gguf, original: Model | None, name: str = "") -> None:
        """A file from another tool has no config in it, and takes the `original`'s."""
        self._tokenizer = GgufTokenizer(file)
        cleanup = ExitStack()
        self._scratch = cleanup.enter_context(scratch_folder(swept_cache() / "decoded"))
        weakref.finalize(self, cleanup.close)
        folder = self._scratch / "model"
        folder.mkdir()
        export = _conversion_of(file, original, folder)
        write_json(export.checkpoint.source.config, folder / "config.json")
        model = Model(
            Checkpoint(_DecodedSource(str(file.path), folder, file=file, export=export)),
            original.device if original else CPU,
            original.sight if original else None,
        )
        super().__init__(model, partial(TransformersGenerator, model, self._tokenizer), name or file.path.name)
        self.seen = seen_records(file)

    @property
    def tokens(self) -> list[str]:
        return self._tokenizer.used_tokens

    @property
    def row_maker(self) -> RowMaker:
        return RowMaker(self._tokenizer, self.context, len(self.tokens))

    def predict(
        self, rows: Sequence[Row], label: str, work: Path, states: Floats | None = None
    ) -> Iterator[Prediction]:
        """Keep the states apart from those of other files that are gated in the same `work` folder."""
        return super().predict(rows, label, self._scratch, states)


@dataclass(frozen=True, kw_only=True)
class _DecodedSource(Source):
    """A checkpoint whose weights are written, a layer at a time, when they are first asked for."""

    file: Gguf = field(compare=False)
    export: Conversion = field(compare=False)

    @cached_property
    def headers(self) -> dict[str, Header]:
        export = self.export
        checkpoint = self.export.checkpoint
        layers = len(checkpoint.layers)
        check_room_to_decode(checkpoint)
        shards = Shards(self.folder, layers + 1, HALF_BYTES * checkpoint.parameters)
        prefix = path_of(checkpoint.skeleton, checkpoint.layers)

        def write_layer(index: int) -> None:
            pieces = export.layer_pieces(index)
            shards.write(index, {f"{prefix}.{index}.{name}": tensor for name, tensor in self._restored(pieces).items()})

        with ThreadPoolExecutor(min(cores(), DECODING_THREADS)) as pool:
            list(progress(pool.map(write_layer, range(layers)), f"Decoding {self.file.path.name}", layers))
        outer = {
            path: _stored(self.file.tensors[name], restored(self.file, export.converter, export.outer_piece(name)))
            for name, path in export.outer.items()
        }
        shards.write(layers, outer)
        shards.finish()
        return Source(self.name, self.folder).headers

    @cached_property
    def fingerprint(self) -> str:
        return self.file.sha256()

    @property
    def stamp(self) -> str:
        return ""

    @property
    def weight_bytes(self) -> int:
        return self.file.size

    def _restored(self, pieces: Iterable[Piece]) -> dict[str, Stored]:
        """Return the tensors that the pieces were taken from, by their names in the layer."""
        tensors = {}
        values_of = partial(restored, self.file, self.export.converter)
        for name, own in by_parameter(pieces).items():
            members = [_stored(self.file.tensors[own[0].name], values) for values in assembled(own, values_of)]
            tensors[name] = Stored.stack(members) if is_stacked(own[0]) else members[0]
        return tensors


def _conversion_of(file: Gguf, original: Model | None, folder: Path) -> Conversion:
    """Return the conversion that would give the file's tensors, from a checkpoint in `folder`."""
    config = _config_of(file, original) | {"tie_word_embeddings": HEAD not in file.tensors}
    export = Conversion(Checkpoint(Source(str(file.path), folder, changed={"config.json": config})), keeps_draft=False)
    for wanted, shape in export.shapes.items():
        if math.prod(file.tensors[wanted].shape if wanted in file.tensors else [0]) != math.prod(shape):
            raise InputError(f"{file.path} has no {wanted} of {list(shape)}; gate it against its own checkpoint.")
    return export


def _config_of(file: Gguf, original: Model | None) -> dict[str, Any]:
    if CONFIG_KEY in file.metadata:
        try:
            return dict(json.loads(file.get(CONFIG_KEY, str)))
        except (ValueError, TypeError):
            raise file.damaged(f"{CONFIG_KEY} is not a JSON object") from None
    if not original:
        raise InputError(f"The engine does not run {file.path}, and it has no config; gate it against its checkpoint.")
    return plain_config(original.checkpoint)


def _stored(tensor: Tensor, values: torch.Tensor) -> Stored:
    """Half precision adds a few thousandths to the squared error of Q8_0."""
    if tensor.type == "I32":
        return Stored.of(values.long())
    return Stored.of(values.to(torch.float16 if is_matrix(tensor.name, tensor.shape) else torch.float32).contiguous())
