"""How many tokens to calibrate and to gate on, and how much disk their hidden states can take."""

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.loading import Model
from trimtab.pipeline.job import EFFORTS, Effort
from trimtab.prune.space import SearchSpace

TOKENS_PER_NEURON = 8
FEWEST_DEFAULT_TOKENS = 16_384
MOST_DEFAULT_TOKENS = {"cpu": 32_768, "cuda": 131_072}
GATE_SHARE = 1 / 4  # of the calibration budget
FEWEST_GATE_TOKENS = 512
# How many copies of the states are alive at once, the journal's too.
OBSERVING_COPIES = 6
CORRECTING_COPIES = 14
FLOAT_BYTES = 4


def token_budget(tokens: int | None, model: Model, effort: Effort = EFFORTS["normal"]) -> int:
    """Return `tokens`, or else enough for each MLP or expert to see several per neuron, up to the device's limit."""
    if tokens:
        return tokens
    full = SearchSpace(model.checkpoint, protected=0).full
    wanted = TOKENS_PER_NEURON * full.neurons * full.experts // _experts_per_token(model.checkpoint)
    usual = min(max(wanted, FEWEST_DEFAULT_TOKENS), MOST_DEFAULT_TOKENS[model.device.type])
    return int(usual * effort.tokens)


def gate_tokens(calibration_budget: int) -> int:
    return max(FEWEST_GATE_TOKENS, int(calibration_budget * GATE_SHARE))


def observing_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    """Estimate the disk that a forward pass takes if all of its states spill."""
    return FLOAT_BYTES * tokens * _state_width(checkpoint) * OBSERVING_COPIES


def correcting_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    """Estimate the same for repair or quantization, with their Hessians and each layer's metric."""
    full = SearchSpace(checkpoint, protected=0).full
    hidden = checkpoint.config.hidden_size
    by_token = _state_width(checkpoint) * CORRECTING_COPIES + 3 * full.neurons * _experts_per_token(checkpoint)
    hessians = 2 * full.experts * full.neurons * (full.neurons + hidden)
    metrics = full.layers * hidden**2
    return FLOAT_BYTES * (tokens * by_token + hessians + metrics)


def backward_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    """Return the disk on which every layer's states wait for the backward pass."""
    return FLOAT_BYTES * tokens * checkpoint.config.hidden_size * len(checkpoint.layers)


def _state_width(checkpoint: Checkpoint) -> int:
    return checkpoint.config.hidden_size * getattr(checkpoint.config, "hc_mult", 1)


def _experts_per_token(checkpoint: Checkpoint) -> int:
    return checkpoint.active_experts or 1
