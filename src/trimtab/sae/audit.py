"""Runs two models through the same frozen SAEs, and finds the features that the second has lost.

What a feature kept is sum(min(original, candidate)) / sum(original) over the tokens, so firing elsewhere or harder
makes up for nothing.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress

import torch

from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.evaluate.features import AuditedLayer, FeatureAudit, LostFeature, Share
from trimtab.evaluate.summary import UNKNOWN_CALIBRATION
from trimtab.layerwise.model import LayerwiseModel
from trimtab.models.provenance import seen_records
from trimtab.models.source import Source
from trimtab.sae.examples import LabelledTexts, rows_of, users_tokens
from trimtab.sae.excerpts import ExcerptFinder
from trimtab.sae.formats import SaeFile
from trimtab.sae.sae import Firings
from trimtab.sae.sites import Site, activations
from trimtab.system.private import SeenRecords
from trimtab.system.progress import progress
from trimtab.system.terminal import note

FEWEST_FIRINGS = 20
# A feature has faded, or vanished, when it has kept less than this.
FADED = 0.5
VANISHED = 0.1


def matching_site(site: Site, kept: Sequence[int]) -> Site | None:
    """Return the candidate's site for one of the original's. For a removed layer, it is the residual stream there."""
    place = bisect_left(kept, site.layer)
    if site.layer in kept:
        return Site(place, site.kind)
    if site.kind not in ("input", "output"):
        return None
    return Site(place - 1) if place else Site(0, "input")


def held_out_rows(examples: LabelledTexts, tokens: int, candidate: Source) -> tuple[list[Row], list[str | None]]:
    """Return about `tokens` tokens that the candidate was not calibrated on, and each scored token's topic."""
    seen = SeenRecords(seen_records(candidate))
    if seen.has_unreadable:
        note(UNKNOWN_CALIBRATION)
    chosen = examples.sample(tokens, without=seen)
    counted = users_tokens(chosen)
    if not any(counted):
        raise InputError("Too little text: the candidate was calibrated on all of it; add records to --data.")
    flags = iter(counted)
    rows = [replace(row, scored=tuple(own and next(flags) for own in row.scored)) for row in rows_of(chosen)]
    labels = compress((label for example in chosen for label in example.labels), counted)
    return rows, [examples.topics[label] if label >= 0 else None for label in labels]


@dataclass(frozen=True)
class Auditor:
    original: LayerwiseModel
    candidate: LayerwiseModel
    saes: Sequence[SaeFile]
    matches: Sequence[Site | None]  # in the candidate, for each SAE
    decode: Callable[[Sequence[int]], str]

    def audit(self, rows: Sequence[Row], topics: Sequence[str | None]) -> FeatureAudit:
        """Compare the two models on the rows' scored tokens. `topics` has an entry for each of those."""
        rows, topics = _without_repeats(rows, topics)
        ids = torch.tensor([token for row in rows for token in row.ids])
        finder = ExcerptFinder(ids, torch.tensor([len(row.ids) for row in rows]), self.decode)
        places = torch.where(torch.tensor([flag for row in rows for flag in row.scored]))[0]
        layers, fired = zip(*self._originals(rows), strict=True)
        compared = [(number, site) for number, site in enumerate(self.matches) if site]
        states = activations(self.candidate, rows, [site for _, site in compared])
        lost = list[tuple[float, LostFeature]]()
        judged = Counter[str | None]()
        for place, inputs in progress(states, "Reading the candidate's features", len(compared)):
            number = compared[place][0]
            layer = layers[number]
            before = fired[number]
            after = Firings(*(part.cpu() for part in self.saes[number].load(inputs.device).encode(inputs)))
            counts = before.feature.bincount().tolist()
            shared = _shared(before, after, layer.features)
            for feature, own in enumerate(before.feature.argsort(stable=True).split(counts)):
                if len(own) < FEWEST_FIRINGS:
                    continue
                tokens = before.token[own]
                values = before.value[own]
                [(topic, most)] = Counter(topics[token] for token in tokens.tolist()).most_common(1)
                topic = topic if most > len(own) / 2 else None
                kept = float(shared[own].sum() / values.sum())
                layer.judged += 1
                judged[topic] += 1
                if kept < FADED:
                    layer.vanished += kept < VANISHED
                    layer.faded += kept >= VANISHED
                    gone = shared[own] < FADED * values
                    found = LostFeature(
                        layer=layer.layer,
                        feature=feature,
                        firings=len(own),
                        kept=kept,
                        vanished=kept < VANISHED,
                        mostly_in=topic,
                        passages=finder.strongest(places[tokens[gone]], values[gone]),
                    )
                    lost.append(((1 - kept) * float(values.sum() / before.value.sum()), found))
        by_topic = Counter(feature.mostly_in for _, feature in lost)
        return FeatureAudit(
            tokens=len(places),
            layers=list(layers),
            topics={name: Share(judged=judged[name], lost=by_topic[name]) for name in sorted(filter(None, judged))},
            lost=[feature for _, feature in sorted(lost, key=lambda pair: -pair[0])],
        )

    def _originals(self, rows: Sequence[Row]) -> list[tuple[AuditedLayer, Firings]]:
        found = []
        states = activations(self.original, rows, [file.spec.site for file in self.saes])
        for number, inputs in progress(states, "Reading the original's features", len(self.saes)):
            file = self.saes[number]
            match = self.matches[number]
            sae = file.load(inputs.device)
            fired = sae.encode(inputs)
            counted = torch.ones(len(inputs), dtype=torch.bool, device=inputs.device)
            fit = file.judge(len(sae.b_enc), sae.sums(inputs, fired, counted))
            if fit.warning:
                note(fit.warning)
            layer = AuditedLayer(**dict(fit), candidate_layer=match.layer if match else None)
            found.append((layer, Firings(*(part.cpu() for part in fired))))
        return found


def _without_repeats(rows: Sequence[Row], topics: Sequence[str | None]) -> tuple[list[Row], list[str | None]]:
    """Score a prefix that rows share, such as a system prompt, only once: it gives the same states in each."""
    fresh = []
    topic_at = dict[int, str | None]()
    remaining = iter(topics)
    for row in rows:
        scored = []
        for prefix, flag in zip(accumulate(row.ids, lambda *pair: hash(pair)), row.scored, strict=True):
            scored.append(flag and prefix not in topic_at)
            if flag:
                topic_at.setdefault(prefix, next(remaining))
        fresh.append(replace(row, scored=tuple(scored)))
    return fresh, list(topic_at.values())


def _shared(before: Firings, after: Firings, features: int) -> torch.Tensor:
    """Return, for each firing in `before`, the lesser of it and the same feature at the same token in `after`."""
    if not len(after.value):
        return torch.zeros_like(before.value)
    wanted = before.token * features + before.feature
    keys = after.token * features + after.feature
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    return torch.minimum(before.value, after.value[places]) * (keys[places] == wanted)
