"""A token-level topic classifier, which reads sparse features or dense activations alike.

Each token gives evidence for each class, linearly. Evidence accumulates, and a gate that is as linear learns where a
passage ends, from this token and the one before:

    score[t] = sigmoid(a . x[t] + b . x[t-1]) * score[t-1] + W x[t]
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.functional import cross_entropy, dropout, embedding_bag, pad

from trimtab.sae.cache import FeatureBatch, FeatureCache, Records
from trimtab.system.progress import progress

EPOCHS = 20
RECORDS = 8
LEARNING_RATES = (0.003, 0.01, 0.03)  # for inputs of `INPUT_NORM`; validation chooses
INPUT_NORM = 4.0
DROPOUT = 0.5
GATES = 2
GATE_BIAS = 2.0  # at the start

# From a batch, a matrix and a share of inputs to drop, to [tokens, outputs].
Product = Callable[[FeatureBatch, torch.Tensor, float], torch.Tensor]


def sparse_product(rows: Records, weight: torch.Tensor, dropped: float = 0) -> torch.Tensor:
    values = dropout(rows.val.float(), dropped)
    return embedding_bag(rows.col.long(), weight, rows.tok_ptr[:-1], mode="sum", per_sample_weights=values)


@dataclass(frozen=True)
class Probe:
    weight: torch.Tensor  # [inputs, classes + GATES]. Class 0 is no topic
    bias: torch.Tensor

    def scores(self, projected: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Return [tokens, classes], given the inputs times `weight`. The recurrence is a scan in log2(tokens) steps."""
        scores = projected[:, :-GATES] + self.bias[:-1]
        here, before = projected[:, -GATES:].T
        gates = (here + before.roll(1) + self.bias[-1]).sigmoid().index_fill(0, lengths.cumsum(0) - lengths, 0)[:, None]
        for shift in (2**power for power in range((len(scores) - 1).bit_length())):
            scores = scores + gates * pad(scores[:-shift], (0, 0, shift, 0))
            gates = gates * pad(gates[:-shift], (0, 0, shift, 0))
        return scores


@dataclass(frozen=True)
class ProbeTrainer:
    cache: FeatureCache
    product: Product
    scales: torch.Tensor  # [inputs, 1]. They give each layer an equal part in a token's norm

    @classmethod
    def sparse(cls, cache: FeatureCache) -> Self:
        squares = torch.zeros_like(cache.layer, dtype=torch.float32)
        for batch in cache.batches("train"):
            own = _counted(batch).repeat_interleave(batch.tok_ptr.diff())
            squares.index_add_(0, batch.col, batch.val.float().square() * own)
        return cls(cache, sparse_product, _scales(cache, squares, cache.layer))

    @classmethod
    def dense(cls, cache: FeatureCache, values: torch.Tensor, layers: torch.Tensor) -> Self:
        """Train on `values`, [tokens, inputs], which may lie in a file. The train split standardizes them."""

        def rows(batch: FeatureBatch) -> torch.Tensor:
            return values[batch.tokens.cpu()].to(batch.tokens.device).float()

        total, squares, count = *torch.zeros(2, len(layers), dtype=torch.float64, device=layers.device), 0
        for batch in cache.batches("train"):
            own = rows(batch)[_counted(batch)].double()
            total = total + own.sum(0)
            squares = squares + own.square().sum(0)
            count = count + len(own)
        mean = (total / count).float()
        std = (squares / count - (total / count) ** 2).clamp(min=1e-12).sqrt().float()

        def product(batch: FeatureBatch, weight: torch.Tensor, dropped: float) -> torch.Tensor:
            return dropout(rows(batch).sub_(mean).div_(std), dropped) @ weight

        return cls(cache, product, _scales(cache, torch.full_like(mean, count), layers))

    def train(self, label: str) -> Probe:
        """Return the probe with the best macro_f1 F1 on the validation split, or without one, on the train split."""
        split = "validation" if self.cache.manifest.splits["validation"] else "train"
        with torch.random.fork_rng():
            probes = [self._fit(rate, f"{label}, at a rate of {rate}") for rate in LEARNING_RATES]
        return max(probes, key=lambda probe: macro_f1(self.f1(probe, split)))

    def f1(self, probe: Probe, split: str) -> list[float | None]:
        """Return each topic's F1 over the split's tokens, or None for a topic that the split lacks."""
        classes = len(self.cache.topics) + 1
        confusion = probe.bias.new_zeros(classes * classes, dtype=torch.long)
        for batch in self.cache.batches(split):
            guesses = probe.scores(self.product(batch, probe.weight, 0), batch.lengths).argmax(1)
            pairs = (batch.labels.long() + 1) * classes + guesses
            confusion += pairs[batch.roles > 0].bincount(minlength=len(confusion))
        confusion = confusion.view(classes, classes)
        hits = confusion.diag()[1:].tolist()
        actual = confusion.sum(1)[1:].tolist()
        predicted = confusion.sum(0)[1:].tolist()
        return [2 * tp / (n + m) if n else None for tp, n, m in zip(hits, actual, predicted, strict=True)]

    def _fit(self, rate: float, label: str) -> Probe:
        torch.manual_seed(0)
        classes = len(self.cache.topics) + 1
        weight = self.scales.new_zeros(len(self.scales), classes + GATES)
        bias = self.scales.new_zeros(classes + 1)
        bias[-1] = GATE_BIAS
        optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()], rate, fused=True)
        for epoch in progress(range(EPOCHS), label):
            optimizer.param_groups[0]["lr"] = rate * (1 - epoch / EPOCHS)
            for batch in self.cache.batches("train", RECORDS, seed=epoch):
                with torch.enable_grad():
                    projected = self.product(batch, weight * self.scales, DROPOUT)
                    losses = cross_entropy(
                        Probe(weight, bias).scores(projected, batch.lengths), batch.labels.long() + 1, reduction="none"
                    )
                    (losses * (batch.roles > 0)).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return Probe(weight.detach() * self.scales, bias.detach())


def macro_f1(f1: list[float | None]) -> float:
    known = [score for score in f1 if score is not None]
    return sum(known) / max(len(known), 1)


def contributions(cache: FeatureCache, probe: Probe) -> torch.Tensor:
    """Return [topics, columns]: how much more a column raises a topic's score on its own train tokens than on all."""
    sums = probe.weight.new_zeros(len(cache.topics) + 1, len(cache.layer))
    counts = torch.zeros_like(sums[:, :1])
    for batch in cache.batches("train"):
        classes = batch.labels.long() + 1
        sizes = batch.tok_ptr.diff()
        values = batch.val.float() * (batch.roles > 0).repeat_interleave(sizes)
        sums.index_put_((classes.repeat_interleave(sizes), batch.col.long()), values, accumulate=True)
        counts += classes[batch.roles > 0].bincount(minlength=len(sums))[:, None]
    means = sums / counts.clamp(min=1)
    evidence = probe.weight[:, :-GATES].T
    return ((means - sums.sum(0) / counts.sum()) * (evidence - evidence.mean(0)).clamp(min=0))[1:]


def _counted(batch: FeatureBatch) -> torch.Tensor:
    """Mask out the template's tokens, and each record's first, whose norm is often far above any other's."""
    return (batch.roles > 0).index_fill(0, batch.lengths.cumsum(0) - batch.lengths, False)


def _scales(cache: FeatureCache, squares: torch.Tensor, layers: torch.Tensor) -> torch.Tensor:
    count = sum(int(_counted(batch).sum()) for batch in cache.batches("train"))
    by_layer = layers.long().bincount(squares)[layers] / count
    return (INPUT_NORM / (by_layer * len(layers.unique())).clamp(min=1e-12).sqrt()).float()[:, None]
