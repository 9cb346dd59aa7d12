"""Keeps the layer that is running on a GPU, and reads and uploads the next one meanwhile."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.devices import free_bytes

LARGEST_SHARE = 1 / 8  # of the GPU's free memory. A larger layer is uploaded an expert at a time, whenever one is used


class Prefetcher:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._most_bytes = LARGEST_SHARE * free_bytes(device)
        self._uploader = ThreadPoolExecutor(1)
        self._uploads: dict[int, Future[Layer]] = {}
        self._current = -1

    def layer(self, index: int) -> Layer:
        """Return the layer. The next is taken to be the one after it, or before it if the pass is going backwards."""
        if index != self._current:
            following = index - 1 if index == self._current - 1 else index + 1
            wanted = [number for number in (index, following) if 0 <= number < len(self._checkpoint.layers)]
            self._uploads = {number: self._uploads.get(number) or self._start(number) for number in wanted}
            self._current = index
        return self._uploads[index].result()

    def _start(self, index: int) -> Future[Layer]:
        return self._uploader.submit(self._upload, self._checkpoint.layer(index))

    def _upload(self, layer: Layer) -> Layer:
        return layer.on(self._device) if layer.nbytes <= self._most_bytes else layer
