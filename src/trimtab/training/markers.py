"""Finds a chat template's markers that a base model never learnt, as it may never have met `<|im_end|>`.

Such a token's rows still equal those of unused tokens, so no change to the layers can make the model prefer it.
"""

from collections.abc import Set

import torch

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.weight import CPU, Weight
from trimtab.text.template import Message
from trimtab.text.tokenizer import Tokenizer

# Of a usual row's distance from the mean. SmolLM2's base has its markers within 0.03 of an unused row. The closest that
# were trained, Granite 4's, are at 0.06.
UNTRAINED_DISTANCE = 0.04
EXCHANGE = [Message(role="user", content="Question?"), Message(role="assistant", content="Answer.")]


def untrained_markers(checkpoint: Checkpoint, tokenizer: Tokenizer, used: Set[int]) -> list[int]:
    """Return the added tokens among those `used` whose row in the embedding or the head is untrained."""
    markers = torch.tensor(sorted(used & tokenizer.added.keys()), dtype=torch.long)
    if not len(markers):
        return []
    is_untrained = torch.zeros(len(markers), dtype=torch.bool)
    for table in checkpoint.token_tables:
        if len(table.shape) == 2:
            is_untrained |= _nearness(table, markers) < UNTRAINED_DISTANCE
    return markers[is_untrained].tolist()


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """Return the marker that ends an answer, if the template writes one."""
    ids, scored = tokenizer.encode_chat(EXCHANGE)
    answer = [token for token, is_scored in zip(ids, scored, strict=True) if is_scored]
    return answer[-1] if answer and answer[-1] in tokenizer.added else None


def _nearness(table: Weight, tokens: torch.Tensor) -> torch.Tensor:
    """Return how far each token's row is from the nearest other, the mean row or zero, whichever is least."""
    rows = table.take(tokens, 0).decode(torch.float32)
    mean = torch.stack([slab.sum(0) for _, slab in table.slabs(CPU)]).sum(0) / table.shape[0]
    nearest = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
    spreads = []
    for first, slab in table.slabs(CPU):
        is_itself = tokens[:, None] == torch.arange(first, first + len(slab))
        distances = torch.cdist(rows, slab).masked_fill(is_itself, torch.inf)
        nearest = torch.minimum(nearest, distances.amin(1))
        spreads.append((slab - mean).norm(dim=1))
    return nearest / torch.cat(spreads).median()
