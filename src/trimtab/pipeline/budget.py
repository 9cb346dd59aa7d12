"""How many tokens to calibrate and to gate on."""

from trimtab.layerwise.loading import Model
from trimtab.pipeline.job import EFFORTS, Effort
from trimtab.prune.space import SearchSpace

TOKENS_PER_NEURON = 8
FEWEST_DEFAULT_TOKENS = 16_384
MOST_DEFAULT_TOKENS = {"cpu": 32_768, "cuda": 131_072}
GATE_SHARE = 1 / 4  # of the calibration budget
FEWEST_GATE_TOKENS = 512


def token_budget(tokens: int | None, model: Model, effort: Effort = EFFORTS["normal"]) -> int:
    """Return `tokens`, or else enough for each MLP or expert to see several per neuron, up to the device's limit."""
    if tokens:
        return tokens
    full = SearchSpace(model.checkpoint, protected=0).full
    wanted = TOKENS_PER_NEURON * full.neurons * full.experts // (model.checkpoint.active_experts or 1)
    usual = min(max(wanted, FEWEST_DEFAULT_TOKENS), MOST_DEFAULT_TOKENS[model.device.type])
    return int(usual * effort.tokens)


def gate_tokens(calibration_budget: int) -> int:
    return max(FEWEST_GATE_TOKENS, int(calibration_budget * GATE_SHARE))
