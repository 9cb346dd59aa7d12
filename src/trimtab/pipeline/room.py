"""Estimates the memory and the disk that a job takes, from the model's config alone."""

import math
from typing import NamedTuple

from trimtab.formats.safetensors.spill import Budget
from trimtab.layerwise import ranks
from trimtab.layerwise.footprint import FLOAT_BYTES, HALF_BYTES, Footprint, chunk_tokens
from trimtab.layerwise.loading import Model
from trimtab.layerwise.saved_states import saving_stride
from trimtab.pipeline.inputs import DistillationText, Inputs
from trimtab.pipeline.target import Target
from trimtab.prune.plan import smallest
from trimtab.quantize.output_side import WIDEST_BAND
from trimtab.training.memory import Lengths, Memory, estimate
from trimtab.training.student import held_bytes
from trimtab.training.teacher import STORED_BYTES

# How many copies of the states are alive at once.
OBSERVING_COPIES = 4
CORRECTING_COPIES = 10
SAVED_COPIES = 4  # for resuming: two streams, as last saved and as being saved
REFITTING_COPIES = 3  # of the MLP's activations
CHANGED_COPIES = 2  # of a layer's weights, in float32
PROCESS_BYTES = 600_000_000  # Python, torch and transformers
LARGEST_BLOCK = 256  # weights
Q8_0_BYTES = 34 / 32  # for each weight


class Room(NamedTuple):
    """In bytes, for all of this machine's ranks, but for `memory`."""

    memory: int  # of one rank's device
    work: int  # on the output's disk, besides the output
    disk: int  # that, and what the gate adds to the cache once the backward pass's states are gone


def room_for(inputs: Inputs, target: Target, budget: Budget) -> Room:
    model = inputs.model
    checkpoint = model.checkpoint
    footprint = Footprint.of(checkpoint)
    layers = len(checkpoint.layers)
    tokens = inputs.expected_tokens // ranks.launched()
    if not tokens:
        return Room(PROCESS_BYTES, 0, 0)
    states = _state_bytes(model, tokens)
    prunes = smallest(target.choices) != inputs.constraints.space.full

    spillable = OBSERVING_COPIES * states
    if inputs.corrects_layers:
        spillable = CORRECTING_COPIES * states * FLOAT_BYTES // model.expected_dtype.itemsize
        spillable += FLOAT_BYTES * CHANGED_COPIES * footprint.parameters
        spillable += FLOAT_BYTES * tokens * footprint.active_neurons * (REFITTING_COPIES if prunes else 1)
    if inputs.distillation:
        spillable = max(spillable, held_bytes(checkpoint))
    lasting = _overflow(spillable, budget) + SAVED_COPIES * states
    measured = 0
    if prunes and inputs.corrects_layers:
        measured += FLOAT_BYTES * layers * footprint.hidden**2  # each layer's metric
    if target.quantizes and inputs.uses_output_side:
        rows = footprint.resident_parameters // footprint.hidden  # about, since most matrices read the stream
        measured += HALF_BYTES * layers * rows * min(WIDEST_BAND, footprint.hidden)
    lasting += measured
    if inputs.distillation:
        lasting += target.disk_bytes() + STORED_BYTES * inputs.distillation.tokens  # a copy, and what the teacher says
        lasting += 2 * target.disk_bytes() + measured  # the baseline's, with its copy
    for_backward = math.ceil(layers / saving_stride(layers, states)) * states if target.quantizes else 0

    on_gpu = model.device.type != "cpu"
    memory = footprint.working_bytes(min(tokens, chunk_tokens(checkpoint, model.device)))
    memory += min(spillable, budget.gpu) if on_gpu else min(spillable, budget.host) + PROCESS_BYTES
    if inputs.distillation:
        needs = distilling_memory(inputs, inputs.distillation, budget)
        memory = max(memory, needs.most if needs.keeps_activations else needs.least)
    # A GPU gates a GGUF from a decoded copy. On a CPU, the original answers from an export.
    cache = int(checkpoint.parameters * (HALF_BYTES * target.quantizes if on_gpu else Q8_0_BYTES))
    lasting *= ranks.on_this_machine()
    for_backward *= ranks.on_this_machine()
    return Room(memory, lasting + for_backward, lasting + max(for_backward, cache))


def distilling_memory(inputs: Inputs, text: DistillationText, budget: Budget, scales: int | None = None) -> Memory:
    """Until the file's `scales` are counted, it is taken to have the largest blocks."""
    model = inputs.model
    checkpoint = model.checkpoint
    resident = min(held_bytes(checkpoint), budget.host if model.device.type == "cpu" else budget.gpu)
    trained = checkpoint.parameters // LARGEST_BLOCK if scales is None else scales
    return estimate(checkpoint, model.device, model.expected_dtype, trained, Lengths.of(text.rows.each()), resident)


def observing_bytes(model: Model, tokens: int, budget: Budget) -> int:
    """Estimate the disk that a forward pass alone takes."""
    states = _state_bytes(model, tokens)
    return _overflow(OBSERVING_COPIES * states, budget) + SAVED_COPIES * states


def _state_bytes(model: Model, tokens: int) -> int:
    config = model.checkpoint.config
    return tokens * config.hidden_size * getattr(config, "hc_mult", 1) * model.expected_dtype.itemsize


def _overflow(spillable: int, budget: Budget) -> int:
    return max(0, spillable - budget.gpu - budget.host)
