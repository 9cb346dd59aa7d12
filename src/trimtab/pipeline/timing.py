"""Estimates how long each step will take, from the time to multiply and to quantize one matrix on this machine."""

import time
from collections import defaultdict
from collections.abc import Callable

import torch

from trimtab.data.rows import count_tokens
from trimtab.evaluate.gate import Gate
from trimtab.layerwise import ranks
from trimtab.layerwise.footprint import Footprint
from trimtab.layerwise.products import linear
from trimtab.pipeline.budget import gate_tokens
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Job
from trimtab.pipeline.measure import FISHER_TOKENS, needs_of
from trimtab.pipeline.target import Target
from trimtab.pipeline.trials import TRIAL_TOKENS
from trimtab.prune.plan import largest, smallest
from trimtab.quantize.block_types import BLOCK_TYPES
from trimtab.quantize.gptq import quantize

SAMPLE_TOKENS = {"cpu": 512, "cuda": 8192}
SAMPLE_ROWS = 8192
# Each piece of work, in forward passes over its tokens. They were fitted to runs of Granite and SmolLM2.
FORWARD = 1.3
BACKWARD = 3
RANKING_TOKENS = 0.5
REPAIRING = 6
SCORING_A_TRIAL = 3
CORRECTING = 5  # for quantization, besides GPTQ itself
DISTILLING = 6
SCORING = 4  # both models, with their heads
ANSWERING = 2  # for each token that an answer may have


def step_names(job: Job) -> list[str]:
    names = ["prepare", "measure", "plan"]
    if job.out is None:
        return names
    names.append("compress")
    if job.effort.distillation and job.format == "gguf":
        names.append("refine")
    if job.data.files or job.data.holdout:
        names.append("gate")
    return names


def estimate_seconds(inputs: Inputs, target: Target) -> tuple[dict[str, float], dict[str, float]]:
    """Return each step's seconds at the least and at the most, since a search may prune or not."""
    job = inputs.job
    needs = needs_of(inputs, target)
    full = inputs.constraints.space.full
    per_token = _seconds_per_token(inputs)
    tokens = inputs.calibration.tokens / ranks.launched()
    forward = per_token * tokens
    repairing = REPAIRING if inputs.corrects_layers else 0

    least: dict[str, float] = defaultdict(float)
    if needs.observations or needs.token_ranking or needs.sensitivity:
        least["measure"] += FORWARD * forward
    if needs.token_ranking:
        least["measure"] += RANKING_TOKENS * forward
    if needs.sensitivity:
        least["measure"] += BACKWARD * forward
    elif needs.fisher:
        least["measure"] += (FORWARD + BACKWARD) * per_token * min(tokens, 2 * FISHER_TOKENS)

    quantizing = 0.0
    if needs.sensitivity:
        quantizing = (
            CORRECTING * forward + inputs.checkpoint.parameters * _seconds_per_weight(inputs) / ranks.launched()
        )
    may_prune = smallest(target.choices) != full
    must_prune = largest(target.choices) != full or (may_prune and not target.quantizes)
    if job.out:
        least["compress"] = quantizing + (repairing * forward if must_prune else 0)
    if job.out and inputs.distillation:
        least["refine"] = DISTILLING * per_token * inputs.distillation.tokens
    if inputs.gate:
        least["gate"] = per_token * _gate_work(inputs.gate)
    else:
        least["gate"] = per_token * SCORING * gate_tokens(inputs.calibration.tokens)

    most = least.copy()
    longest_pass = quantizing + (repairing * forward if may_prune else 0)
    if job.out:
        most["compress"] = longest_pass
    if may_prune and job.goal.needs_search:
        most["plan"] = job.effort.trials * (repairing + SCORING_A_TRIAL) * per_token * min(tokens, TRIAL_TOKENS)
    if may_prune and job.out and target.size_limit and target.quantizes:
        most["plan"] += least["compress"] + 2 * SCORING * per_token * gate_tokens(inputs.calibration.tokens)
    if inputs.search_gate:  # the winner's file is then made already
        attempt = per_token * _gate_work(inputs.search_gate)
        least["plan"] += least.pop("compress") + attempt
        most["plan"] += job.effort.attempts * (most.pop("compress") + attempt)
    elif job.goal.within_limits and not target.quantizes:
        most["plan"] += job.effort.attempts * (longest_pass + forward)
    return least, most


def _gate_work(gate: Gate) -> float:
    """Return the gate's work, in tokens of a forward pass."""
    prompts = [problem.prompt for problem in gate.problems]
    answering = sum(prompt.max_tokens for prompt in prompts)
    return SCORING * count_tokens(gate.rows + gate.general) + ANSWERING * answering


def _seconds_per_token(inputs: Inputs) -> float:
    """Return the time of a forward pass's products, going by one of an MLP's shape."""
    model = inputs.model
    footprint = Footprint.of(model.checkpoint)
    tokens = min(inputs.calibration.tokens, SAMPLE_TOKENS[model.device.type])
    states = torch.ones(tokens, footprint.hidden, dtype=model.expected_dtype, device=model.device)
    matrix = states.new_ones(min(footprint.width, SAMPLE_ROWS), footprint.hidden)
    return _timed(lambda: linear(states, matrix)) * footprint.active_parameters / (tokens * matrix.numel())


def _seconds_per_weight(inputs: Inputs) -> float:
    full = inputs.constraints.space.full
    device = inputs.model.device
    rows = min(full.experts * full.neurons, SAMPLE_ROWS)
    weights = torch.randn(1, rows, 256, generator=torch.Generator()).to(device)
    hessian = torch.eye(256, device=device)[None]
    reach = inputs.job.effort.scale_reach
    return _timed(lambda: quantize(weights, BLOCK_TYPES["IQ3_XXS"], hessian, reach).values) / weights.numel()


def _timed(work: Callable[[], torch.Tensor]) -> float:
    """Return the seconds of a second run, since the first also compiles kernels."""
    for _ in range(2):
        started = time.monotonic()
        work().sum().item()  # which waits for a GPU
    return time.monotonic() - started
