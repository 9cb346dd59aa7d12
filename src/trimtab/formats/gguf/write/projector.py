"""Writes an mmproj. It suits every model that is made from the checkpoint, since the stream keeps its basis."""

from pathlib import Path

import gguf

from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, Tensor, read_gguf
from trimtab.formats.gguf.vision.keys import projector_keys
from trimtab.formats.gguf.vision.tensors import vision_tensors
from trimtab.formats.gguf.write.writer import GgufWriter, file_bytes
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.card import gguf_origin
from trimtab.models.provenance import FINGERPRINT_KEY
from trimtab.system.progress import progress


class Projector:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Refuse a vision tower that llama.cpp could not load."""
        source = checkpoint.source
        keys = projector_keys(source)
        if not checkpoint.vision_weights:
            raise InputError(f"{source.name} holds no vision tower, though its config has one.")
        self._tensors = list(vision_tensors(checkpoint, keys))
        general = {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "general.name": source.public_name,
            "general.file_type": gguf.LlamaFileType.MOSTLY_F16.value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            FINGERPRINT_KEY: source.fingerprint,
        }
        tensors = {tensor.name: Tensor(tensor.name, tensor.shape, tensor.type) for tensor in self._tensors}
        self._header = Gguf(Path(source.name), general | gguf_origin(source) | keys, tensors)
        self.bytes = file_bytes(self._header)

    def is_at(self, path: Path) -> bool:
        """Say whether a file is this very mmproj, as from an earlier run."""
        try:
            keys = read_gguf(path).metadata
        except InputError:
            return False
        return keys.get(FINGERPRINT_KEY) == self._header.metadata[FINGERPRINT_KEY] and path.stat().st_size == self.bytes

    def write(self, path: Path) -> None:
        writer = GgufWriter(path, self._header)
        for tensor in progress(self._tensors, "Writing the vision tower"):
            writer.put_plain(tensor.name, tensor.values().reshape(-1, tensor.shape[-1]))
