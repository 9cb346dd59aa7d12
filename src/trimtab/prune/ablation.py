"""Ranks layers by ablation: how far the predictions move when each one alone is taken out."""

from collections.abc import Sequence

import torch

from trimtab.data.calibration import Calibration
from trimtab.data.rows import first_rows
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.predictor import scored_blocks
from trimtab.layerwise.token_weights import relative_weights, token_weights
from trimtab.prune.objective import Objective
from trimtab.prune.solvers import FeatureBlock, ridge

TRAIN_TOKENS = 3072
SCORED_TOKENS = 512


def removal_losses(
    layerwise: LayerwiseModel, calibration: Calibration, candidates: Sequence[int], repair: bool, journal: Journal
) -> dict[int, float]:
    """Return the KL, in nats, that removing each candidate costs on the first validation rows, all in one pass.

    Repair wins back much of what a layer does linearly, so with `repair` a fitted linear map stands in for it.
    """
    repair = repair and layerwise.checkpoint.family.adds_mlp
    train = first_rows(calibration.train, TRAIN_TOKENS) if repair else []
    validation = first_rows(calibration.validation, SCORED_TOKENS, scored_only=True)
    forward = layerwise.over(train, validation)
    weights = token_weights(forward, train + validation)
    loop = journal.loop("removals", range(len(layerwise.checkpoint.layers)), "Trying each layer's removal")
    states = loop.carried("states", weights) or forward.embed()
    carried = {index: loop.carried(f"without-{index}", states.validation) for index in candidates}
    variants = {index: variant for index, variant in carried.items() if variant}
    for index in loop:
        layer = layerwise.load(index)
        variants = dict(zip(variants, forward.validation.run_each(layer, list(variants.values())), strict=True))
        before = states
        states = forward.run(layer, states)
        if index in candidates:
            variants[index] = _linear_stand_in(before, states, weights) if repair else before.validation
        loop.finish(states=states, **{f"without-{removed}": variant for removed, variant in variants.items()})

    head = layerwise.load_head()
    losses = dict.fromkeys(variants, 0.0)
    streams = (scored_blocks(forward.validation, stream) for stream in (states.validation, *variants.values()))
    for true, *blocks in zip(*streams, strict=True):
        expected = head(true).log_softmax(-1)
        for removed, block in zip(variants, blocks, strict=True):
            kl = torch.nn.functional.kl_div(head(block).log_softmax(-1), expected, reduction="sum", log_target=True)
            losses[removed] += float(kl.nan_to_num(torch.inf))
    scored = sum(len(chunk.predicting) for chunk in forward.validation.chunks)
    return {removed: loss / max(scored, 1) for removed, loss in losses.items()}


def _linear_stand_in(before: ChunkedTensor, after: ChunkedTensor, weights: ChunkedTensor) -> ChunkedTensor:
    """Return the validation rows' states, had a linear map stood in for the layer."""
    scale = relative_weights(weights, before, after).map(torch.sqrt)
    objective = Objective(scale, torch.eye(before.width, device=before.chunks[0].device))
    residual = after.map(lambda after, before, scale: (after.float() - before) * scale, before, scale)
    ridge([FeatureBlock.whole(before, scale)], residual, objective, start=0.1)
    return after.validation.map(
        lambda after, left, scale: (after - left / scale).to(after.dtype), residual.validation, scale.validation
    )
