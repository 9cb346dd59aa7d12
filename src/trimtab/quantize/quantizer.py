"""Quantizes a whole model into a store, as the pass over its layers asks for each part."""

import math
from collections.abc import Container
from dataclasses import dataclass

import torch

from trimtab.formats.gguf.convert.metadata import embedding_scale
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.correction import LayerCorrector
from trimtab.layerwise.model import Pass
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.quantize.sequential import LayerQuantizer, Store


@dataclass(frozen=True)
class Quantizer:
    conversion: TensorMap
    sensitivity: Sensitivity
    store: Store
    keeps_codes: Container[int]  # the file's layers whose experts stay in the MXFP4 that they came in

    def for_layer(self, corrector: LayerCorrector, place: int) -> LayerQuantizer:
        output_hessians = {}
        for ending, bands in self.sensitivity.read_output_hessians(corrector.index).items():
            name = f"blk.{place}.{ending}"
            if len(bands) * bands.shape[1] <= math.prod(self.conversion.shapes[name][:-1]):  # or its rows were pruned
                output_hessians[name] = upload(bands, corrector.loaded.device).float()
        return LayerQuantizer(corrector, self.conversion.converter, place, self.store, output_hessians)

    def quantize_tables(self, forward: Pass) -> ChunkedTensor:
        """Quantize the embedding and the head, and return the states that the quantized embedding gives."""
        states = forward.embed()
        rows_by_chunk = self._embedding_rows(forward)
        for name, hessian in self.sensitivity.table_hessians.items():
            for first_row, slab in self.conversion.outer_weight(name).slabs(forward.layerwise.device):
                [quantized] = self.store({name: slab[None]}, hessian[None], first_row, {})[name]
                if name == EMBEDDING:
                    errors = quantized - slab
                    for chunk, rows in enumerate(rows_by_chunk):
                        self._add_errors(states, chunk, rows - first_row, errors, forward.layerwise.streams)
        return states

    def _add_errors(
        self, states: ChunkedTensor, chunk: int, rows: torch.Tensor, errors: torch.Tensor, streams: int
    ) -> None:
        """Add to each of a chunk's states its token's row of `errors`, if those have that row."""
        [tokens] = torch.where((rows >= 0) & (rows < len(errors)))
        own = errors[upload(rows[tokens], errors.device)].repeat(1, streams)
        padded = torch.nn.functional.pad(own, (0, states.width - own.shape[1]))
        states.add_rows(chunk, upload(tokens, errors.device), padded, embedding_scale(self.conversion.checkpoint))

    def _embedding_rows(self, forward: Pass) -> list[torch.Tensor]:
        """Return each token's row in the file's embedding, chunk by chunk. A dropped token has -1."""
        kept = self.conversion.tokens or range(self.conversion.shapes[EMBEDDING][0])
        row_of = {token: row for row, token in enumerate(kept)}
        return [
            chunk.ids.new_tensor([row_of.get(token, -1) for token in chunk.ids.tolist()]) for chunk in forward.chunks
        ]
