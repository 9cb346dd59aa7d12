"""Estimates how long a shrink will take, from the time of one layer and of one small matrix on this machine."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from trimtab.data.rows import count_tokens, first_rows
from trimtab.layerwise import ranks
from trimtab.prune.plan import EFFORTS
from trimtab.prune.pruner import PROXY_TRAIN_TOKENS, Pruner
from trimtab.quantize.block_types import BLOCK_TYPES
from trimtab.quantize.gptq import quantize
from trimtab.system.terminal import note

SAMPLE_TOKENS = 2048
SAMPLE_ROWS = 8192
# Each step's time, in forward passes over its tokens. They were fitted to runs of Granite and SmolLM2.
OBSERVING = 1.3
REPAIRING = 6
SENSITIVITY = 3.5
MENDING = 5
RANKING = 1.5
DISTILLING = 6


def announce_time(pruner: Pruner, work: Path, files: int) -> None:
    """Say how long the work should take, unless some of it is done already."""
    if not any(ranks.all_gather(any(work.glob("*/*.result")))):
        note(describe_time(pruner, files))


def describe_time(pruner: Pruner, files: int) -> str:
    """Say how long the work will take up to the gate. `files` is the most GGUFs that it makes."""
    target = pruner.target
    tokens = pruner.calibration.tokens / ranks.count()
    effort = EFFORTS[pruner.target.effort]
    forward = _seconds_per_token(pruner)
    repairing = REPAIRING if pruner.repair else 1
    cutting = forward * tokens * (OBSERVING + repairing)
    trials = forward * min(tokens, PROXY_TRAIN_TOKENS) * (repairing + 3) * effort.trials * target.searches
    least = forward * tokens * RANKING * bool(target.vocabulary)
    if files:
        each = forward * tokens * MENDING + pruner.checkpoint.parameters * _seconds_per_weight(pruner, effort.scales)
        least += forward * tokens * SENSITIVITY + each
        least += forward * pruner.calibration.tokens * effort.distillation * DISTILLING
        most = least + files * cutting + (files - 1) * each + trials
    else:
        least += cutting
        most = least + trials + (5 * cutting if target.searches and not (target.keep or target.size) else 0)
    low, high = (math.ceil(seconds / 60) for seconds in (least, most))
    span = f"{low:,} to {high:,}" if high > low else f"{low:,}"
    return f"At --effort {target.effort}, this should take about {span} min, besides the gate (an estimate)."


def _seconds_per_token(pruner: Pruner) -> float:
    rows = first_rows(pruner.calibration.train, SAMPLE_TOKENS)
    layerwise = pruner.layerwise
    forward = layerwise.over(rows)
    layer = layerwise.load(pruner.space.narrowable[0])
    states = forward.embed()
    return _timed(lambda: forward.run(layer, states).chunks[-1].get()) * pruner.space.full.layers / count_tokens(rows)


def _seconds_per_weight(pruner: Pruner, scales: int) -> float:
    full = pruner.space.full
    device = pruner.layerwise.device
    weights = torch.randn(1, min(full.experts * full.neurons, SAMPLE_ROWS), 256, generator=torch.Generator()).to(device)
    hessian = torch.eye(256, device=device)[None]
    return _timed(lambda: quantize(weights, BLOCK_TYPES["IQ3_XXS"], hessian, scales).d) / weights.numel()


def _timed(work: Callable[[], torch.Tensor]) -> float:
    """Return the seconds of a second run, since the first also reads weights and compiles kernels."""
    for _ in range(2):
        started = time.monotonic()
        work().sum().item()  # which waits for a GPU
    return time.monotonic() - started
