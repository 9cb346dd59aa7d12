"""A sparse autoencoder. Every format that is read comes down to this one formula:

p = (normalized(x) - offset) W_enc + b_enc,    f = p where p > threshold and p is among the k largest
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from trimtab.layerwise.products import packed_linear

BLOCK = 256  # tokens whose features are dense at once
GROUP = 8
Normalization = Literal["none", "constant_norm_rescale", "layer_norm"]


class Firings(NamedTuple):
    """The features that are not zero, in order of token and then of feature."""

    token: torch.Tensor
    feature: torch.Tensor
    value: torch.Tensor

    def where(self, keep: torch.Tensor) -> Self:
        return type(self)(*(part[keep] for part in self))

    def strongest(self, k: int) -> Self:
        """Keep each token's k largest values."""
        counts = self.token.bincount()
        if not (counts > k).any():
            return self
        crowded = torch.where(counts[self.token] > k)[0]
        order = crowded[self.value[crowded].argsort(descending=True, stable=True)]
        tokens, by_token = self.token[order].sort(stable=True)
        ranks = torch.arange(len(tokens), device=tokens.device) - torch.searchsorted(tokens, tokens)
        return self.where(torch.ones_like(self.token, dtype=torch.bool).index_fill(0, order[by_token][ranks >= k], 0))


@dataclass(frozen=True)
class Sae:
    w_enc: torch.Tensor  # [inputs, features]
    b_enc: torch.Tensor
    w_dec: torch.Tensor  # [features, inputs]
    b_dec: torch.Tensor
    threshold: torch.Tensor  # at least 0
    subtracts_b_dec: bool = False
    k: int = 0  # 0 keeps all
    by_slice: bool = False  # the k are the largest of each of k equal slices
    normalization: Normalization = "none"
    centres: bool = False  # it was trained on a model whose states were made zero-mean

    def encode(self, inputs: torch.Tensor) -> Firings:
        product = packed_linear(self.w_enc.T, self.b_enc, min(len(inputs), BLOCK))
        blocks = []
        for number, block in enumerate(inputs.split(BLOCK)):
            token, feature, value = self._fired(product(self._prepared(block)[0] - self.b_dec * self.subtracts_b_dec))
            blocks.append((token + number * BLOCK, feature, value))
        return Firings(*map(torch.cat, zip(*blocks, strict=True)))

    def errors(self, inputs: torch.Tensor, fired: Firings) -> torch.Tensor:
        """Return each token's squared reconstruction error, [tokens]."""
        starts = torch.searchsorted(fired.token, torch.arange(len(inputs), device=inputs.device))
        decoded = embedding_bag(fired.feature, self.w_dec, starts, mode="sum", per_sample_weights=fired.value)
        prepared, scale = self._prepared(inputs)
        return decoded.add_(self.b_dec).sub_(prepared).mul_(scale).square_().sum(1)

    def sums(self, inputs: torch.Tensor, fired: Firings, counted: torch.Tensor) -> torch.Tensor:
        """Return [tokens, firings, squared error, squared inputs, *inputs], each summed over the `counted` tokens."""
        x = inputs[counted].float()
        x = x - x.mean(1, keepdim=True) if self.centres else x
        terms = counted, counted[fired.token], self.errors(inputs, fired)[counted], x.square().sum(1)
        return torch.cat([torch.stack([term.sum(dtype=torch.float64) for term in terms]), x.sum(0).double()]).cpu()

    def _prepared(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Return the normalized inputs, and what they were divided by."""
        x = inputs.float()
        if self.centres or self.normalization == "layer_norm":
            x = x - x.mean(1, keepdim=True)
        if self.normalization == "none":
            return x, 1.0
        by_length = self.normalization == "constant_norm_rescale"
        scale = x.square().mean(1, keepdim=True).sqrt() if by_length else x.std(1, keepdim=True) + 1e-5
        return x / scale, scale

    def _fired(self, dense: torch.Tensor) -> Firings:
        if not self.k:
            token, feature = above(dense, self.threshold)
            return Firings(token, feature, dense[token, feature])
        if self.by_slice:
            slices = dense.unflatten(1, (self.k, -1))
            chosen = slices.argmax(2) + torch.arange(self.k, device=dense.device) * slices.shape[2]
        else:
            chosen = topk_indices(dense, self.k).sort().values
        values = dense.gather(1, chosen)
        token, slot = torch.where(values > 0)
        return Firings(token, chosen[token, slot], values[token, slot])


def above(values: torch.Tensor, thresholds: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return `torch.where(values > thresholds)`, which on a CPU is several times as quick in NumPy."""
    if not values.is_cpu:
        return torch.where(values > thresholds)
    return tuple(map(torch.from_numpy, divmod(np.flatnonzero(values.numpy() > thresholds.numpy()), len(thresholds))))


def topk_indices(values: torch.Tensor, k: int) -> torch.Tensor:
    """Return the indices of each row's k largest values. They lie in the k groups with the largest maxima."""
    groups, rest = divmod(values.shape[1], GROUP)
    if rest or groups < 2 * k:
        return values.topk(k, sorted=False).indices
    best = topk_indices(values.unflatten(1, (GROUP, groups)).amax(1), k)
    places = (best[:, None] + torch.arange(GROUP, device=values.device)[:, None] * groups).flatten(1)
    return places.gather(1, values.gather(1, places).topk(k, sorted=False).indices)
