"""How much each calibration token counts, in a repair's least squares and in a Hessian."""

from collections.abc import Sequence

import numpy as np
import torch

from trimtab.data.calibration import Calibration
from trimtab.data.prefixes import lay_out
from trimtab.data.rows import Row
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise.batches import Chunk
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.model import LayerwiseModel, Pass

PROMPT_WEIGHT = 0.5  # a prompt's tokens matter only through the keys and values that they leave


def calibration_pass(layerwise: LayerwiseModel, calibration: Calibration) -> tuple[Pass, ChunkedTensor]:
    """Return a pass over this rank's rows, sorted so that like prefixes share chunks, and its tokens' weights."""
    train = sorted(calibration.train, key=lambda row: row.ids)
    validation = sorted(calibration.validation, key=lambda row: row.ids)
    forward = layerwise.over(train, validation, shared=True)
    return forward, token_weights(forward, calibration.rows)


def token_weights(forward: Pass, all_rows: Sequence[Row]) -> ChunkedTensor:
    """Return weights, [tokens, 1]. A prefix that n rows share, such as a system prompt, counts sqrt(n) times."""
    laid_out = lay_out((row.ids for row in all_rows), fewest=1)
    repeats = np.bincount(np.concatenate(laid_out))
    places_of = {row.ids: places for row, places in zip(all_rows, laid_out, strict=True)}

    def weights(chunk: Chunk) -> torch.Tensor:
        total = np.zeros(chunk.size, np.float32)
        for row, places in zip(chunk.rows, chunk.places, strict=True):
            own = row.weight * np.where(row.predicting, 1, PROMPT_WEIGHT)
            total[places.numpy()] += own / np.sqrt(repeats[places_of[row.ids]])
        return upload(torch.from_numpy(total), forward.layerwise.device)[:, None]

    return forward.chunked(map(weights, forward.chunks))


def relative_weights(weights: ChunkedTensor, before: ChunkedTensor, after: ChunkedTensor) -> ChunkedTensor:
    """Return weights that make errors relative to the state's size, as the next norm will.

    A few tokens' states grow a hundredfold in one layer. Dividing by both the size before and the size after
    keeps them from ruling a fit, while what produces them still counts for enough to survive pruning.
    """

    def relative(weights: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        sizes = before.float().norm(dim=-1, keepdim=True) * after.float().norm(dim=-1, keepdim=True)
        return weights / sizes.clamp(min=sizes.median() * 1e-3 + 1e-20)

    return weights.map(relative, before, after)
