"""Ranks tokens by how likely the original finds them on the data, and estimates the KL of dropping the rest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from trimtab.data.calibration import Calibration
from trimtab.data.prefixes import Prefixes
from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.evaluate.predictor import BLOCK
from trimtab.evaluate.trimmed import DROPPED
from trimtab.formats.safetensors.vocabulary import Vocabulary
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.outer import Head
from trimtab.text.images import is_image_token
from trimtab.text.template import Message

AUTO_KL = 0.005  # what `auto` may cost where there is no size to weigh it against
CHAT = [Message(role=role, content="a") for role in ("system", "user", "assistant")]


@dataclass(frozen=True)
class TokenRanking:
    order: list[int]  # the likeliest first
    losses: NDArray[np.float64]  # the estimated KL of keeping so many of them

    @property
    def auto(self) -> int:
        return int(np.argmax(self.losses <= AUTO_KL))

    def loss(self, rows: int) -> float:
        """Return the estimated KL of an embedding of so many rows. Spare rows hold no token."""
        return float(self.losses[min(rows, len(self.order))])

    def kept(self, count: int) -> list[int]:
        return sorted(self.order[:count])


def rank_tokens(
    vocabulary: Vocabulary, head: Head, final_states: ChunkedTensor, calibration: Calibration, more: Sequence[Row]
) -> TokenRanking:
    """Rank by the mean prediction, in prompts too, since answers quote them. A token in `more` counts as it occurs."""

    def expected_counts(chunk: torch.Tensor) -> torch.Tensor:
        counts = torch.zeros(vocabulary.rows, dtype=torch.float64, device=chunk.device)
        for block in filter(len, chunk.split(BLOCK)):
            counts += head(block).softmax(-1).sum(0)
        return counts

    expected = ranks.broadcast(final_states.total(expected_counts).cpu().numpy()) / calibration.tokens
    prefixes = Prefixes()
    seen = [token for row in (*calibration.rows, *more) for token in row.ids[prefixes.add(row.ids) :]]
    seen = [token for token in seen if not is_image_token(token)]
    if vocabulary.tokenizer.chat_template:
        with suppress(InputError):
            seen += vocabulary.tokenizer.encode_chat(CHAT)[0]
    shares = np.maximum(expected, np.bincount(seen, minlength=vocabulary.rows) / len(seen))
    order = vocabulary.ranked(shares)
    dropped = np.append(shares[order][::-1].cumsum()[::-1], 0)
    dropped[: vocabulary.fewest] = np.inf
    return TokenRanking(order, dropped * -DROPPED)
