"""What the pass over the layers and distillation need of a quantized model on disk, in any format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch

from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.quantize.output_side import Encoder
from trimtab.quantize.sequential import Matrices


class TensorFile(Protocol):
    """A file or a folder that has its full size from the start. Rows of stacked experts are numbered through."""

    path: Path
    is_new: bool  # no stopped run left it

    @property
    def types(self) -> Mapping[str, str]:
        """By the tensors' names in GGUF."""

    def encoder(self, tensors: Matrices, hessians: torch.Tensor, scale_reach: int) -> Encoder:
        """Return what quantizes any rows of these tensors, which have one type and these damped Hessians."""

    def put(self, name: str, data: torch.Tensor, first_row: int = 0) -> None:
        """Write rows of the bytes that an encoder gave."""

    def put_plain(self, name: str, values: torch.Tensor, first_row: int = 0) -> None:
        """Write rows with no calibration."""

    def read(self, piece: Piece) -> torch.Tensor:
        """Return the piece's rows in float32."""

    def scaled_together(self, name: str) -> int:
        """Return how many of a tensor's weights share a scale that takes any gain, or 0 where there is none."""

    def rescale(self, name: str, gains: torch.Tensor) -> None:
        """Multiply each of those runs of weights by its gain. The codes stay."""

    def finish(self) -> None: ...
