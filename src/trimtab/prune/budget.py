"""How many tokens to calibrate on by default, and how much disk their hidden states can take."""

import os

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise import ranks
from trimtab.layerwise.loading import Model
from trimtab.prune.plan import EFFORTS
from trimtab.prune.search_space import SearchSpace

TOKENS_PER_NEURON = 8
FEWEST_DEFAULT_TOKENS = 16_384
MOST_DEFAULT_TOKENS = {"cpu": 32_768, "cuda": 131_072}
OBSERVING_STATES = 6
REPAIRING_STATES = 14  # how many copies of the states are alive at once, the journal's too


def token_budget(tokens: int | None, model: Model, effort: str = "normal") -> int:
    """Return `tokens`, or else enough for each MLP or expert to see several per neuron, up to the device's limit."""
    full = SearchSpace(model.checkpoint, protected=0).full
    wanted = TOKENS_PER_NEURON * full.neurons * full.experts // _experts_per_token(model.checkpoint)
    usual = min(max(wanted, FEWEST_DEFAULT_TOKENS), MOST_DEFAULT_TOKENS[model.device.type])
    return tokens or int(usual * EFFORTS[effort].tokens)


def working_bytes(checkpoint: Checkpoint, tokens: int, repair: bool) -> int:
    """Estimate the bytes of disk that float32 hidden states and Hessians take if all of them spill."""
    full = SearchSpace(checkpoint, protected=0).full
    hidden = checkpoint.config.hidden_size
    state = hidden * getattr(checkpoint.config, "hc_mult", 1)
    if not repair:
        return 4 * tokens * state * OBSERVING_STATES
    by_token = state * REPAIRING_STATES + 3 * full.neurons * _experts_per_token(checkpoint)
    return 4 * (tokens * by_token + 2 * full.experts * full.neurons * (full.neurons + hidden) + full.layers * hidden**2)


def disk_bytes(checkpoint: Checkpoint, tokens: int, repair: bool, model_bytes: int) -> int:
    """Estimate the disk that a shrink needs: the states of this machine's ranks, and on the first rank the model."""
    states = working_bytes(checkpoint, tokens // ranks.count(), repair) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return states if ranks.rank() else states + model_bytes


def gguf_disk_bytes(checkpoint: Checkpoint, tokens: int, file_bytes: int) -> int:
    """Estimate the same for a GGUF, whose sensitivity needs every layer's states kept for the way back."""
    kept = 4 * tokens * checkpoint.config.hidden_size * len(checkpoint.layers)
    return disk_bytes(checkpoint, tokens, True, file_bytes) + kept


def _experts_per_token(checkpoint: Checkpoint) -> int:
    return checkpoint.active_experts or 1
