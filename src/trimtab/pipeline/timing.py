"""Estimates how long each step will take, from the time to multiply, factorize and quantize one matrix here."""

import timeit
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from trimtab.data.rows import count_tokens
from trimtab.evaluate.gate import Gate
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise import ranks
from trimtab.layerwise.cholesky import cholesky
from trimtab.layerwise.footprint import Footprint
from trimtab.layerwise.products import linear
from trimtab.pipeline.budget import gate_tokens
from trimtab.pipeline.inputs import DistillationText, Inputs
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


class Seconds(NamedTuple):
    """A step's time depends on what it finds, such as whether to prune."""

    least: float
    most: float

    @classmethod
    def about(cls, seconds: float) -> "Seconds":
        return cls(seconds, seconds)

    @classmethod
    def total(cls, parts: Collection["Seconds"]) -> "Seconds":
        return cls(sum(part.least for part in parts), sum(part.most for part in parts))

    def times(self, count: int) -> "Seconds":
        return Seconds(count * self.least, count * self.most)


def estimate_seconds(inputs: Inputs, target: Target) -> dict[str, Seconds]:
    """Return each step's time, in a job that writes one file."""
    estimator = _Estimator(inputs, target)
    steps = {
        "prepare": Seconds.about(estimator.writing()),
        "measure": Seconds.about(estimator.measuring()),
        "plan": estimator.planning(),
        "gate": Seconds.about(estimator.gating(inputs.gate)),
    }
    if not (inputs.job.goal.within_limits and target.quantizes):  # or the search has made the winner's file already
        steps["compress"] = estimator.compressing()
    if inputs.distillation:
        steps["refine"] = Seconds.about(estimator.distilling(inputs.distillation))
    return steps


class _Estimator:
    def __init__(self, inputs: Inputs, target: Target) -> None:
        self._inputs = inputs
        self._target = target
        self._needs = needs_of(inputs, target)
        self._full = inputs.constraints.space.full
        self._per_token = _seconds_per_token(inputs)
        self._tokens = inputs.expected_tokens / ranks.launched()
        self._forward = self._per_token * self._tokens
        self._factorizing = _seconds_to_factorize(inputs)
        self._quantizing = 0.0
        if self._needs.sensitivity:
            rounding = inputs.checkpoint.parameters * _seconds_per_weight(inputs) / ranks.launched()
            self._quantizing = CORRECTING * self._forward + FACTORIZATIONS_TO_QUANTIZE * self._factorizing + rounding

    def writing(self) -> float:
        unwritten = self._inputs.unwritten
        return WRITING * self._per_token * unwritten.tokens if unwritten else 0

    def measuring(self) -> float:
        needs = self._needs
        seconds = 0.0
        if needs.observations or needs.token_ranking or needs.sensitivity:
            seconds += FORWARD * self._forward
        if needs.token_ranking:
            seconds += RANKING_TOKENS * self._forward
        if needs.sensitivity:
            seconds += (BACKWARD + HEAD_AND_BACK * _head_share(self._inputs)) * self._forward + self._factorizing
        elif needs.fisher:
            seconds += (FORWARD + BACKWARD) * self._per_token * min(self._tokens, 2 * FISHER_TOKENS)
        return seconds

    def planning(self) -> Seconds:
        job = self._inputs.job
        target = self._target
        compressing = self.compressing()
        has_choice = smallest(target.choices) != largest(target.choices)
        least = 0.0
        most = 0.0
        if has_choice and job.goal.needs_search:
            most += job.effort.trials * self._trial()
        if has_choice and target.size_limit and target.quantizes:  # an unpruned file too, and the runoff
            most += compressing.least + 2 * self.gating(None)
        if job.goal.within_limits and target.quantizes:
            judging = self.gating(self._inputs.search_gate)
            least += compressing.least + judging
            most += job.effort.attempts * (compressing.most + judging)
        elif job.goal.within_limits:
            most += job.effort.attempts * (compressing.most + self._forward)
        return Seconds(least, most)

    def compressing(self) -> Seconds:
        choices = self._target.choices
        may_prune = smallest(choices) != self._full
        must_prune = largest(choices) != self._full or (may_prune and not self._target.quantizes)
        whole = self._quantizing
        pruned = self._quantizing + self._repairing(self._tokens)
        return Seconds(pruned if must_prune else whole, pruned if may_prune else whole)

    def distilling(self, text: DistillationText) -> float:
        training = DISTILLING * (1 + _head_share(self._inputs)) * text.tokens / ranks.launched()
        writing = WRITING * text.unwritten.tokens
        return self._per_token * (training + writing) + self.gating(self._inputs.validation_gate)

    def gating(self, gate: Gate | None) -> float:
        return self._per_token * _gate_work(self._inputs, gate)

    def _trial(self) -> float:
        tokens = min(self._tokens, TRIAL_TOKENS)
        share = min(1, SAMPLED_LAYERS / self._full.layers) if self._target.quantizes else 1
        return share * self._repairing(tokens) + SCORING_A_TRIAL * self._per_token * tokens

    def _repairing(self, tokens: float) -> float:
        if not self._inputs.corrects_layers:
            return 0
        return REPAIRING * self._per_token * tokens + FACTORIZATIONS_TO_REPAIR * self._factorizing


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
    seconds = _timed(lambda: linear(states, matrix), runs=6)  # it is short, and nearly all else is in its terms
    return seconds * footprint.active_parameters / (tokens * matrix.numel())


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


def _timed(work: Callable[[], torch.Tensor], runs: int = 2) -> float:
    """Return the seconds of the quickest run, since the first also compiles kernels, and any may be disturbed."""
    return min(timeit.repeat(lambda: work().sum().item(), repeat=runs, number=1))  # `item` waits for a GPU
