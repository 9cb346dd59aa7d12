"""Estimates how long each step will take, from the time to multiply, factorize and quantize one matrix here."""

import time
from collections import defaultdict
from collections.abc import Callable

import torch

from trimtab.data.rows import count_tokens
from trimtab.evaluate.gate import Gate
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise import ranks
from trimtab.layerwise.cholesky import cholesky
from trimtab.layerwise.footprint import Footprint
from trimtab.layerwise.products import linear
from trimtab.pipeline.budget import gate_tokens
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Job
from trimtab.pipeline.measure import FISHER_TOKENS, needs_of
from trimtab.pipeline.target import Target
from trimtab.pipeline.trials import SAMPLED_LAYERS, TRIAL_TOKENS
from trimtab.prune.plan import largest, smallest
from trimtab.quantize.block_types import BLOCK_TYPES
from trimtab.quantize.gptq import quantize

SAMPLE_TOKENS = {"cpu": 512, "cuda": 8192}
SAMPLE_ROWS = 8192
SAMPLE_WIDTH = {"cpu": 2048, "cuda": 8192}
# Each piece of work, in forward passes over its tokens. They were fitted to runs of Granite and SmolLM2.
FORWARD = 1.3
BACKWARD = 2.5
HEAD_AND_BACK = 3  # in passes of the head alone
RANKING_TOKENS = 0.5
REPAIRING = 6
SCORING_A_TRIAL = 3
CORRECTING = 4  # for quantization, besides GPTQ itself
DISTILLING = 6  # with the teacher's pass
SCORING = 4  # both models, with their heads
WRITING = 4
ANSWERING = 2  # for each token that an answer may have
# What does not grow with the tokens, in factorizations of each MLP's Hessian. It rules in wide models.
FACTORIZATIONS_TO_QUANTIZE = 3
FACTORIZATIONS_TO_REPAIR = 10


def step_names(job: Job) -> list[str]:
    names = ["prepare", "measure", "plan"]
    if job.out is None:
        return names
    names.append("compress")
    if job.effort.distillation and job.format != "checkpoint":
        names.append("refine")
        if not job.goal.within_limits:
            names.append("compare")
    if job.data.files or job.data.holdout:
        names.append("gate")
    return names


def estimate_seconds(inputs: Inputs, target: Target) -> tuple[dict[str, float], dict[str, float]]:
    """Return each step's seconds at the least and at the most, since a search may prune or not."""
    job = inputs.job
    needs = needs_of(inputs, target)
    full = inputs.constraints.space.full
    per_token = _seconds_per_token(inputs)
    tokens = inputs.expected_tokens / ranks.launched()
    forward = per_token * tokens
    factorizing = _seconds_to_factorize(inputs)

    def repairing(tokens: float) -> float:
        if not inputs.corrects_layers:
            return 0
        return REPAIRING * per_token * tokens + FACTORIZATIONS_TO_REPAIR * factorizing

    least: dict[str, float] = defaultdict(float)
    if inputs.unwritten:
        least["prepare"] = WRITING * per_token * inputs.unwritten.tokens
    if needs.observations or needs.token_ranking or needs.sensitivity:
        least["measure"] += FORWARD * forward
    if needs.token_ranking:
        least["measure"] += RANKING_TOKENS * forward
    if needs.sensitivity:
        least["measure"] += (BACKWARD + HEAD_AND_BACK * _head_share(inputs)) * forward + factorizing
    elif needs.fisher:
        least["measure"] += (FORWARD + BACKWARD) * per_token * min(tokens, 2 * FISHER_TOKENS)

    quantizing = 0.0
    if needs.sensitivity:
        quantizing = CORRECTING * forward + FACTORIZATIONS_TO_QUANTIZE * factorizing
        quantizing += inputs.checkpoint.parameters * _seconds_per_weight(inputs) / ranks.launched()
    may_prune = smallest(target.choices) != full
    must_prune = largest(target.choices) != full or (may_prune and not target.quantizes)
    if job.out:
        least["compress"] = quantizing + (repairing(tokens) if must_prune else 0)
    if job.out and inputs.distillation:
        distilling = DISTILLING * (1 + _head_share(inputs)) * inputs.distillation.tokens / ranks.launched()
        writing = WRITING * inputs.distillation.unwritten.tokens
        least["refine"] = per_token * (distilling + writing + _gate_work(inputs, inputs.validation_gate))
    least["gate"] = per_token * _gate_work(inputs, inputs.gate)

    most = least.copy()
    longest_pass = quantizing + (repairing(tokens) if may_prune else 0)
    if job.out:
        most["compress"] = longest_pass
    has_choice = smallest(target.choices) != largest(target.choices)
    if has_choice and job.goal.needs_search:
        trial_tokens = min(tokens, TRIAL_TOKENS)
        share = min(1, SAMPLED_LAYERS / full.layers) if target.quantizes else 1
        trial = share * repairing(trial_tokens) + SCORING_A_TRIAL * per_token * trial_tokens
        most["plan"] = job.effort.trials * trial
    if has_choice and job.out and target.size_limit and target.quantizes:
        most["plan"] += least["compress"] + 2 * per_token * _gate_work(inputs, None)
    if job.goal.within_limits and target.quantizes:  # the winner's file is then made already
        attempt = per_token * _gate_work(inputs, inputs.search_gate)
        least["plan"] += least.pop("compress") + attempt
        most["plan"] += job.effort.attempts * (most.pop("compress") + attempt)
    elif job.goal.within_limits:
        most["plan"] += job.effort.attempts * (longest_pass + forward)
    return least, most


def _gate_work(inputs: Inputs, gate: Gate | None) -> float:
    """Return a gate's work, in tokens of a forward pass. One that is not open is taken to mark no answers."""
    if not gate:
        return SCORING * gate_tokens(inputs.expected_tokens)
    prompts = [problem.prompt for problem in gate.problems]
    answering = sum(prompt.max_tokens for prompt in prompts)
    return SCORING * count_tokens(gate.rows + gate.general) + ANSWERING * answering


def _seconds_per_token(inputs: Inputs) -> float:
    """Return the time of a forward pass's products, going by one of an MLP's shape."""
    model = inputs.model
    footprint = Footprint.of(model.checkpoint)
    tokens = min(inputs.expected_tokens, SAMPLE_TOKENS[model.device.type])
    states = torch.ones(tokens, footprint.hidden, dtype=model.expected_dtype, device=model.device)
    matrix = states.new_ones(min(footprint.width, SAMPLE_ROWS), footprint.hidden)
    return _timed(lambda: linear(states, matrix)) * footprint.active_parameters / (tokens * matrix.numel())


def _head_share(inputs: Inputs) -> float:
    """Return the head's work for a token, over that of all the layers."""
    config = inputs.checkpoint.config
    return float(config.vocab_size * config.hidden_size / Footprint.of(inputs.checkpoint).active_parameters)


def _seconds_to_factorize(inputs: Inputs) -> float:
    """Return the time of one Cholesky factorization for each MLP or expert in the model."""
    device = inputs.model.device
    full = inputs.constraints.space.full
    width = max(full.neurons, inputs.checkpoint.config.hidden_size)
    hessian = torch.eye(min(width, SAMPLE_WIDTH[device.type]), device=device)
    return float(_timed(lambda: cholesky(hessian)) * (width / len(hessian)) ** 3 * full.experts * full.layers)


def _seconds_per_weight(inputs: Inputs) -> float:
    full = inputs.constraints.space.full
    device = inputs.model.device
    rows = min(full.experts * full.neurons, SAMPLE_ROWS)
    weights = upload(torch.randn(1, rows, 256, generator=torch.Generator()), device)
    hessian = torch.eye(256, device=device)[None]
    reach = inputs.job.effort.scale_reach
    return _timed(lambda: quantize(weights, BLOCK_TYPES["IQ3_XXS"], hessian, reach).values) / weights.numel()


def _timed(work: Callable[[], torch.Tensor]) -> float:
    """Return the seconds of a second run, since the first also compiles kernels."""
    for _ in range(2):
        started = time.monotonic()
        work().sum().item()  # which waits for a GPU
    return time.monotonic() - started
