"""Ranks layers by measurement: how far the predictions move when each one alone is taken out."""

from collections.abc import Sequence

import torch

from trimtab.corpus.rows import count_tokens, first_rows
from trimtab.corpus.splits import Calibration
from trimtab.parity.predictor import BLOCK
from trimtab.stream.batches import predicting_tokens
from trimtab.stream.model import Stream
from trimtab.surgery.objective import Objective, relative_weights, token_weights
from trimtab.surgery.solvers import Block, ridge
from trimtab.terminal import progress

FIT_TOKENS = 3072
SCORED_TOKENS = 512


def removal_losses(
    stream: Stream, calibration: Calibration, candidates: Sequence[int], repair: bool
) -> dict[int, float]:
    """Each candidate layer's KL on the first choosing rows. All variants go down the layers together.

    Repair wins back much of what a layer does linearly, so with `repair` a fitted linear map stands in for it.
    """
    fit = first_rows(calibration.fit, FIT_TOKENS) if repair else []
    choose = first_rows(calibration.choose, SCORED_TOKENS, scored_only=True)
    fitted = count_tokens(fit)
    states, forward = stream.embed(fit + choose)
    choosing = stream.embed(choose)[1]
    weights = token_weights(fit + choose, stream.device)
    variants: dict[int, torch.Tensor] = {}
    for index in progress(range(len(stream.checkpoint.layers)), "Trying each layer's removal"):
        layer = stream.load_layer(index)
        variants = {removed: choosing.run(layer, index, variant) for removed, variant in variants.items()}
        before, states = states, forward.run(layer, index, states)
        if index in candidates:
            variants[index] = (_linear_guess(before, states, weights, fitted) if repair else before)[fitted:].clone()

    head, losses = stream.load_head(), dict.fromkeys(variants, 0.0)
    predicting = predicting_tokens(choose, stream.device)
    for tokens in predicting.split(BLOCK):
        expected = head(states[fitted:][tokens]).log_softmax(-1)
        for removed, variant in variants.items():
            actual = head(variant[tokens]).log_softmax(-1)
            kl = torch.nn.functional.kl_div(actual, expected, reduction="sum", log_target=True)
            losses[removed] += float(kl.nan_to_num(torch.inf)) / len(predicting)
    return losses


def _linear_guess(before: torch.Tensor, after: torch.Tensor, weights: torch.Tensor, fitted: int) -> torch.Tensor:
    scale = relative_weights(weights, before, after).sqrt()[:, None]
    objective = Objective(scale, fitted, torch.eye(before.shape[1], device=before.device))
    residual = (after.float() - before.float()) * scale
    ridge([Block.whole(before * scale)], residual, objective, start=0.1)
    return (after - residual / scale).to(after.dtype)
