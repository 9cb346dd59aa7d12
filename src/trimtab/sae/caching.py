"""Writes a cache in two steps, each a shard at a time.

The columns are known only once all training records are seen. So each shard is first stored with every feature as a
column, which is what a stopped run resumes from, and then again with the chosen ones.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from trimtab.errors import InputError
from trimtab.evaluate.features import Reconstruction
from trimtab.layerwise.model import LayerwiseModel
from trimtab.sae.cache import ARRAYS, COLUMNS, read_tensors, shard_name, write_tensors
from trimtab.sae.examples import SPLITS, LabelledText, LabelledTexts, in_groups, rows_of, users_tokens
from trimtab.sae.formats import SaeFile, Tensors
from trimtab.sae.manifest import CACHE, CachedLayer, CacheManifest, CacheSummary, FeatureOrigin
from trimtab.sae.sites import activations
from trimtab.system.machine import return_freed_memory
from trimtab.system.progress import progress
from trimtab.system.terminal import note

SHARD_TOKENS = {"cpu": 8192, "cuda": 65_536}
FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Encoder:
    layerwise: LayerwiseModel
    saes: Sequence[SaeFile]
    top_k: int

    @cached_property
    def widths(self) -> list[int]:
        return [len(file.load(torch.device("cpu")).b_enc) for file in self.saes]

    @cached_property
    def offsets(self) -> list[int]:
        """Return where each SAE's features start among those of all the SAEs, and last their total."""
        return list(accumulate(self.widths, initial=0))

    def shard(self, examples: Sequence[LabelledText]) -> Tensors:
        """Return the cache's arrays with every feature as a column, and each SAE's sums for the summary."""
        device = self.layerwise.device
        counted = torch.tensor(users_tokens(examples))
        parts = []
        sums = {}
        for number, inputs in activations(self.layerwise, rows_of(examples), [sae.spec.site for sae in self.saes]):
            sae = self.saes[number].load(device)
            fired = sae.encode(inputs)
            return_freed_memory()
            token, feature, value = (part.cpu() for part in fired.strongest(self.top_k))
            totals = len(fired.value), fired.value.double().sum(), len(value), value.double().sum()
            sums[f"fit.{number}"] = sae.sums(inputs, fired, counted.to(device))
            sums[f"totals.{number}"] = torch.tensor([*totals, (value > FLOAT16_MAX).sum()], dtype=torch.float64)
            columns = (feature + self.offsets[number]).int()
            parts.append((token.bincount(minlength=len(inputs)), columns, value.clamp(max=FLOAT16_MAX).half()))
        lists = {
            "ids": [token for example in examples for token in example.ids],
            "labels": [label for example in examples for label in example.labels],
            "roles": [role for example in examples for role in example.roles],
            "lengths": [len(example.roles) for example in examples],
            "splits": [example.split for example in examples],
        }
        return (
            _by_token(parts) | {name: torch.tensor(values, dtype=ARRAYS[name]) for name, values in lists.items()} | sums
        )

    def write_shards(self, examples: LabelledTexts, folder: Path) -> list[Path]:
        """Write the shards that a stopped run did not. An SAE that does not match is reported after the first."""
        finished = len(list(folder.glob("shard-*")))
        if finished:
            note(f"Resuming after {finished} shard(s).")
        shards = list[Path]()
        tokens = SHARD_TOKENS[self.layerwise.device.type]
        for group in in_groups(progress(examples, "Caching records", examples.count), tokens):
            path = folder / shard_name(len(shards))
            shards.append(path)
            if not path.exists():
                shard = self.shard(group)
                write_tensors(shard, path)
                for fit in self.fits(shard):
                    if fit.warning and len(shards) == 1:
                        note(fit.warning)
        return shards

    def fits(self, sums: Tensors) -> list[Reconstruction]:
        return [file.judge(self.widths[n], sums[f"fit.{n}"]) for n, file in enumerate(self.saes)]

    def finish(self, shards: Sequence[Path], cap: int, topics: list[str], folder: Path) -> CacheSummary:
        """Choose the columns, and write the shards into the folder with only those."""
        folder.mkdir(exist_ok=True)
        sums = _summed(shards, self.offsets[-1])
        features = [_most_frequent(counts, cap) for counts in sums["trained"].split(self.widths)]
        columns = [chosen + first for chosen, first in zip(features, self.offsets, strict=False)]
        for number, path in enumerate(shards):
            shard = with_columns(read_tensors(path), torch.cat(columns), self.offsets[-1])
            write_tensors(shard, folder / shard_name(number))
        layers = [
            torch.full_like(layer_features, file.spec.site.layer)
            for layer_features, file in zip(features, self.saes, strict=True)
        ]
        write_tensors({"layer": torch.cat(layers).int(), "feature": torch.cat(features).int()}, folder / COLUMNS)
        totals = [
            torch.cat([sums[f"totals.{n}"], sums["mass"][:, own].sum(1), sums["mass"][:, first:last].sum(1)])
            for n, (own, first, last) in enumerate(zip(columns, self.offsets, self.offsets[1:], strict=False))
        ]
        return CacheSummary(
            **_losses(torch.stack(totals).sum(0)),
            records=int(sums["records"].sum()),
            tokens=int(sums["tokens"]),
            columns=sum(map(len, columns)),
            topics=topics,
            splits=dict(zip(SPLITS, sums["records"].tolist(), strict=True)),
            layers=[
                CachedLayer(**dict(fit), **_losses(total), columns=len(own))
                for fit, total, own in zip(self.fits(sums), totals, columns, strict=True)
            ],
        )


def check_train_split(examples: LabelledTexts) -> None:
    if not any(examples.split_of(record) == "train" for record in examples.records()):
        raise InputError(
            "No record is for training, and those choose the columns; add records, or correct their splits."
        )


def write_manifest(
    folder: Path,
    summary: CacheSummary,
    origin: FeatureOrigin,
    examples: LabelledTexts,
    data: list[str],
    cap: int,
    shards: int,
) -> None:
    settings = {"seed": examples.seed, "cap": cap, "shards": shards, "trimtab_version": version("trimtab")}
    sources = {"origin": origin, "data": [Path(name).name for name in data], "data_sha256": examples.digest}
    manifest = CacheManifest.model_validate(dict(summary) | settings | sources)
    (folder / CACHE).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))
    if summary.overflowed:
        note(f"{summary.overflowed:,} values are beyond float16, and are stored as {FLOAT16_MAX:,.0f}.")


def with_columns(shard: Tensors, columns: torch.Tensor, count: int) -> Tensors:
    """Return a shard's arrays with only these of its `count` columns, numbered afresh."""
    numbers = torch.full((count,), -1, dtype=torch.int32)
    numbers[columns] = torch.arange(len(columns), dtype=torch.int32)
    col = numbers[shard["col"]]
    kept = col >= 0
    sparse = {"col": col[kept], "val": shard["val"][kept], "tok_ptr": pad(kept.cumsum(0), (1, 0))[shard["tok_ptr"]]}
    return {name: shard[name] for name in ARRAYS} | sparse


def _by_token(parts: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> Tensors:
    """Merge each SAE's (counts by token, columns, values) into one CSR matrix."""
    tok_ptr = pad(torch.stack([counts for counts, _, _ in parts]).sum(0).cumsum(0), (1, 0))
    col = torch.empty(int(tok_ptr[-1]), dtype=ARRAYS["col"])
    val = torch.empty(int(tok_ptr[-1]), dtype=ARRAYS["val"])
    free = tok_ptr[:-1].clone()
    for counts, columns, values in parts:
        places = (free - counts.cumsum(0) + counts).repeat_interleave(counts) + torch.arange(len(columns))
        col[places] = columns
        val[places] = values
        free += counts
    return {"col": col, "val": val, "tok_ptr": tok_ptr}


def _summed(shards: Iterable[Path], features: int) -> Tensors:
    sums: Tensors = {}
    for shard in map(read_tensors, shards):
        col = shard["col"]
        trains = (shard["splits"] == SPLITS.index("train")).repeat_interleave(shard["lengths"])
        terms = {name: tensor for name, tensor in shard.items() if name not in ARRAYS} | {
            "trained": col[trains.repeat_interleave(shard["tok_ptr"].diff())].bincount(minlength=features),
            "mass": torch.stack([col.bincount(minlength=features), col.bincount(shard["val"].double(), features)]),
            "records": shard["splits"].bincount(minlength=len(SPLITS)),
            "tokens": shard["lengths"].sum(),
        }
        sums = {name: term + sums.get(name, 0) for name, term in terms.items()}
    return sums


def _most_frequent(counts: torch.Tensor, cap: int) -> torch.Tensor:
    order = counts.argsort(descending=True, stable=True)[:cap]
    return order[counts[order] > 0].sort().values


def _losses(totals: torch.Tensor) -> dict[str, Any]:
    count, value, top_count, top_value, overflowed, final_count, final_value, _, stored_value = totals.tolist()
    return {
        "lost_to_top_k": (count - top_count) / (count or 1),
        "lost_to_cap": (top_count - final_count) / (count or 1),
        "value_lost_to_top_k": (value - top_value) / (value or 1),
        "value_lost_to_cap": (stored_value - final_value) / (value or 1),
        "overflowed": int(overflowed),
    }
