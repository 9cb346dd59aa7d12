"""The loss on next tokens: the KL from a target's likeliest tokens, with all the others taken as one.

A teacher gives the target in distillation (Hinton et al., 2015). With all the probability on the text's own token, the
same loss is the cross-entropy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from trimtab.data.rows import Row
from trimtab.training.examples import Example, OnDemand, padded
from trimtab.training.loop import suit_attention

LEAST_REST = 1e-6  # below which one minus a sum of probabilities is rounding


class NextTokens(NamedTuple):
    predicting: tuple[bool, ...]  # a mask of the positions whose next token is scored
    ids: torch.Tensor  # [scored tokens, k]
    probabilities: torch.Tensor  # [scored tokens, k]


def supervised(rows: Sequence[Row]) -> Sequence[Example[NextTokens]]:
    """Return examples that teach the rows' own scored tokens."""

    def own_tokens(place: int) -> Example[NextTokens]:
        row = rows[place]
        ids = torch.tensor(row.ids)[list(row.scored), None]
        return example(row, ids, torch.ones(ids.shape))

    return OnDemand(len(rows), own_tokens)


def example(row: Row, ids: torch.Tensor, probabilities: torch.Tensor) -> Example[NextTokens]:
    """Return the row up to its last prediction, since what follows that cannot change the loss."""
    length = len(row.ids) - row.predicting[::-1].index(True)
    return Example(row.ids[:length], NextTokens(row.predicting[:length], ids, probabilities), len(ids))


def top_kl(log_probs: torch.Tensor, ids: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """Return the KL summed over tokens. `log_probs` is the student's, [tokens, vocabulary]."""
    top = log_probs.gather(1, ids.long())
    rest = (1 - top.exp().sum(1, keepdim=True)).clamp(min=LEAST_REST).log()
    p = torch.cat([probabilities, (1 - probabilities.sum(1, keepdim=True)).clamp(min=0)], 1)
    return (torch.xlogy(p, p) - p * torch.cat([top, rest], 1)).sum()


class NextTokenLoss(nn.Module):
    """Runs a model with products in `dtype`, the residual stream in float32, and the head only where scored."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self._device = device
        self._dtype = dtype
        for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
            norm.float()  # on a CPU it takes no input that is wider than its weights

    def forward(self, examples: Sequence[Example[NextTokens]]) -> torch.Tensor:
        predicting, ids, probabilities = zip(*(example.target for example in examples), strict=True)
        wanted = padded(predicting, self._device)
        suit_attention(self.model, self._device, wanted.shape[1])
        with (
            self.model.get_input_embeddings().register_forward_hook(lambda _, __, states: states.float()),
            self.model.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0][wanted]),
            torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16),
        ):
            logits = self.model(
                input_ids=padded([example.ids for example in examples], self._device), use_cache=False
            ).logits
        targets = (torch.cat(parts).to(self._device) for parts in (ids, probabilities))
        return top_kl(logits.log_softmax(-1, dtype=torch.float32), *targets)
