"""Trains a probe on a cache, compares it with a dense baseline, and names the features behind each topic."""

from importlib.metadata import version
from pathlib import Path

import torch

from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.layerwise.loading import Model
from trimtab.sae.cache import FeatureCache, write_tensors
from trimtab.sae.caching import SHARD_TOKENS
from trimtab.sae.examples import ROLES, SPLITS, whole_rows
from trimtab.sae.excerpts import ExcerptFinder
from trimtab.sae.manifest import CACHE, PROBE, PROBE_WEIGHTS, FeatureOrigin, ProbeManifest
from trimtab.sae.probe import Probe, ProbeTrainer, contributions, macro_f1
from trimtab.sae.results import FeaturesProbeResult, Topic, TopicFeature
from trimtab.sae.sites import Site, activations, width_at
from trimtab.system.progress import progress
from trimtab.text.tokenizer import Tokenizer

REPORT = "report.html"
FEATURES_SHOWN = 8


class DenseBaseline:
    """The activations that the SAEs were given, on which a second probe shows what the features cost."""

    def __init__(self, cache: FeatureCache, model: Model, sites: list[Site]) -> None:
        self.cache = cache
        self.model = model
        self.sites = sites
        self.layers = torch.tensor([site.layer for site in sites for _ in range(width_at(model.checkpoint, site))])
        self.disk_bytes = len(cache.ids) * len(self.layers) * model.layerwise.dtype.itemsize

    def compute(self, file: Path) -> torch.Tensor:
        """Run the model on the cache's tokens again, and return [tokens, inputs], mapped from `file`."""
        cache = self.cache
        model = self.model
        values = torch.from_file(str(file), True, len(cache.ids) * len(self.layers), dtype=model.layerwise.dtype)
        values = values.view(len(cache.ids), -1)
        ends = cache.lengths.cumsum(0)
        records = cache.ids.split(cache.lengths.tolist())
        start = 0
        record = Record("", "", CACHE)
        sizes = (ends // SHARD_TOKENS[model.device.type]).unique_consecutive(return_counts=True)[1]
        for group in progress(torch.arange(len(records)).split(sizes.tolist()), "Computing the dense activations"):
            rows = [row for n in group for row in whole_rows(model.row_maker, record, records[n].tolist())]
            stop = int(ends[group[-1]])
            values[start:stop] = torch.cat(
                [layer_states.cpu() for _, layer_states in activations(model.layerwise, rows, self.sites)], 1
            )
            start = stop
        return values


def check_labels(cache: FeatureCache, name: Path) -> None:
    """Refuse a cache on which no probe can be both trained and tested."""
    for split in ("train", "test"):
        if not cache.manifest.splits[split]:
            raise InputError(
                f'{name} has no {split} records; add records, or give some "split": "{split}", and cache them again.'
            )
    if not (_topic_counts(cache, "train").any() and _topic_counts(cache, "test").any() and len(cache.col)):
        raise InputError(
            f"{name} needs features, and topics in both its training and its test records; "
            "tag more of the text, like <math>...</math>, and cache it again."
        )


def train_and_compare(cache: FeatureCache, baseline: DenseBaseline, work: Path) -> tuple[Probe, FeaturesProbeResult]:
    """Train a probe on the features and one on the baseline. Return the first, with both's F1 on the test split."""
    sparse = ProbeTrainer.sparse(cache)
    dense = ProbeTrainer.dense(cache, baseline.compute(work / "dense"), baseline.layers.to(cache.ids.device))
    probe = sparse.train("Training the probe")
    f1 = sparse.f1(probe, "test")
    dense_f1 = dense.f1(dense.train("Training the dense baseline"), "test")
    features = _top_features(cache, probe, baseline.model.tokenizer)
    tokens = _topic_counts(cache, "test").tolist()
    topics = {
        name: Topic(tokens=tokens[n], f1=f1[n], dense_f1=dense_f1[n], features=features[n])
        for n, name in enumerate(cache.topics)
    }
    return probe, FeaturesProbeResult(macro_f1=macro_f1(f1), dense_macro_f1=macro_f1(dense_f1), topics=topics)


def save_probe(probe: Probe, cache: FeatureCache, origin: FeatureOrigin, report: str, folder: Path) -> None:
    chats = 2 * int((cache.roles == ROLES.index("text")).sum()) < int((cache.roles > 0).sum())
    manifest = ProbeManifest(trimtab_version=version("trimtab"), origin=origin, topics=cache.topics, chats=chats)
    folder.mkdir()
    (folder / PROBE).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))
    write_tensors(vars(probe) | {"layer": cache.layer, "feature": cache.feature}, folder / PROBE_WEIGHTS)
    (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")


def _topic_counts(cache: FeatureCache, split: str) -> torch.Tensor:
    """Return how many tokens each topic has in the split."""
    labels = cache.labels[(cache.splits == SPLITS.index(split)).repeat_interleave(cache.lengths)]
    return labels[labels >= 0].bincount(minlength=len(cache.topics))


def _top_features(cache: FeatureCache, probe: Probe, tokenizer: Tokenizer) -> list[list[TopicFeature]]:
    finder = ExcerptFinder(cache.ids.cpu(), cache.lengths.cpu(), tokenizer.decode)

    def described(column: int) -> TopicFeature:
        entries = torch.where(cache.col == column)[0]
        tokens = torch.searchsorted(cache.tok_ptr, entries, right=True) - 1
        own = cache.roles[tokens] > 0
        passages = finder.strongest(tokens[own].cpu(), cache.val[entries[own]].float().cpu())
        return TopicFeature(layer=int(cache.layer[column]), feature=int(cache.feature[column]), passages=passages)

    return [
        [described(column) for column in gains.argsort(descending=True)[:FEATURES_SHOWN].tolist() if gains[column] > 0]
        for gains in contributions(cache, probe)
    ]
