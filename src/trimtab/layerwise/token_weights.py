"""How much each calibration token counts, in a repair's least squares and in a Hessian."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import torch

from trimtab.data.calibration import Calibration
from trimtab.data.rows import Row
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.model import LayerwiseModel, Pass

PROMPT_WEIGHT = 0.5  # a prompt's tokens matter only through the keys and values that they leave
PREFIX_TOKENS = 1024  # how far into a row a shared prefix is looked for


def calibration_pass(layerwise: LayerwiseModel, calibration: Calibration) -> tuple[Pass, ChunkedTensor]:
    """Return a pass over this rank's rows, sorted so that like lengths share batches, and its tokens' weights."""
    splits = (sorted(rows, key=lambda row: len(row.ids)) for rows in (calibration.train, calibration.validation))
    forward = layerwise.over(*splits, shared=True)
    return forward, token_weights(forward, calibration.rows)


def token_weights(forward: Pass, all_rows: Sequence[Row]) -> ChunkedTensor:
    """Return weights, [tokens, 1]. A prefix that n rows share, such as a system prompt, counts sqrt(n) times."""
    repeats = Counter(key for row in all_rows for key in islice(_prefix_hashes(row), PREFIX_TOKENS))

    def weights(rows: Sequence[Row]) -> torch.Tensor:
        pairs = (pair for row in rows for pair in zip(row.predicting, _prefix_hashes(row), strict=True))
        values = [(1.0 if predicting else PROMPT_WEIGHT) / repeats.get(key, 1) ** 0.5 for predicting, key in pairs]
        return torch.tensor(values, device=forward.layerwise.device)[:, None]

    return forward.chunked(weights(chunk.rows) for chunk in forward.chunks)


def relative_weights(weights: ChunkedTensor, before: ChunkedTensor, after: ChunkedTensor) -> ChunkedTensor:
    """Return weights that make errors relative to the state's size, as the next norm will.

    A few tokens' states grow a hundredfold in one layer. Dividing by both the size before and the size after
    keeps them from ruling a fit, while what produces them still counts for enough to survive the cut.
    """

    def relative(weights: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        sizes = before.float().norm(dim=-1, keepdim=True) * after.float().norm(dim=-1, keepdim=True)
        return weights / sizes.clamp(min=sizes.median() * 1e-3 + 1e-20)

    return weights.map(relative, before, after)


def _prefix_hashes(row: Row) -> Iterator[int]:
    return accumulate(row.ids, lambda key, token: hash((key, token)))
