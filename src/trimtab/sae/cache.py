"""Reads a cache of features: a CSR matrix of [tokens, columns], with each token's id, role and topic."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch.nn.functional import pad

from trimtab.errors import InputError, reason
from trimtab.sae.examples import ROLES, SPLITS
from trimtab.sae.manifest import CACHE, CacheManifest
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.manifests import read_manifest
from trimtab.system.paths import expanded

COLUMNS = "columns.safetensors"
ARRAYS = {"col": torch.int32, "val": torch.float16, "tok_ptr": torch.int64, "ids": torch.int32}
ARRAYS |= {"labels": torch.int16, "roles": torch.int8, "lengths": torch.int32, "splits": torch.int8}


def shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


@dataclass(frozen=True)
class Records:
    """Whole records, end to end. Token t's features are `col` and `val` from `tok_ptr[t]` up to `tok_ptr[t + 1]`."""

    col: torch.Tensor
    val: torch.Tensor
    tok_ptr: torch.Tensor
    ids: torch.Tensor  # for each token
    labels: torch.Tensor  # a topic's number, or -1
    roles: torch.Tensor
    lengths: torch.Tensor  # for each record
    splits: torch.Tensor


@dataclass(frozen=True)
class FeatureBatch(Records):
    tokens: torch.Tensor  # each token's place in the cache


@dataclass(frozen=True)
class FeatureCache(Records):
    layer: torch.Tensor  # for each column
    feature: torch.Tensor
    manifest: CacheManifest

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        folder = expanded(Path(path))
        manifest = read_manifest(folder / CACHE, CacheManifest, "trimtab features cache")
        shards = [read_tensors(folder / shard_name(number)) for number in range(manifest.shards)]
        try:
            whole = {name: torch.cat([shard[name] for shard in shards]) for name in ARRAYS}
            whole["tok_ptr"] = pad(torch.cat([shard["tok_ptr"].diff() for shard in shards]).cumsum(0), (1, 0))
            cache = cls(**whole, **read_tensors(folder / COLUMNS), manifest=manifest)
            if cache._is_sound():
                return cache
        except (KeyError, TypeError, RuntimeError):
            pass
        raise InputError(f"{folder} is damaged: its arrays disagree; restore it, or make it again.")

    @property
    def topics(self) -> list[str]:
        return self.manifest.topics

    def to(self, device: str | torch.device) -> Self:
        moved: dict[str, Any] = {name: getattr(self, name).to(device) for name in (*ARRAYS, "layer", "feature")}
        return replace(self, **moved)

    def batches(self, split: str | None = None, records: int = 16, seed: int | None = None) -> Iterator[FeatureBatch]:
        """Yield the records of a split, or all, shuffled if there is a seed. Only the first batch waits for a GPU."""
        if split not in (None, *SPLITS) or records < 1:
            raise InputError(f"A batch takes one record or more, of all or of {', '.join(SPLITS)}; ask for that.")
        chosen = torch.where(self.splits == SPLITS.index(split) if split else self.splits >= 0)[0]
        if seed is not None:
            chosen = chosen[torch.randperm(len(chosen), generator=torch.Generator().manual_seed(seed))]
        bounds = pad(self.lengths.cumsum(0), (1, 0))
        sizes = torch.stack([bounds.diff(), self.tok_ptr[bounds].diff()], 1)[chosen].cpu()
        for first in range(0, len(chosen), records):
            some = chosen[first : first + records]
            count, entries = sizes[first : first + records].sum(0).tolist()
            tokens = _ranges(bounds[some], bounds[some + 1], count)
            starts = self.tok_ptr[tokens]
            stops = self.tok_ptr[tokens + 1]
            places = _ranges(starts, stops, entries)
            yield FeatureBatch(
                *(self.col[places], self.val[places], pad((stops - starts).cumsum(0), (1, 0))),
                *(self.ids[tokens], self.labels[tokens], self.roles[tokens], self.lengths[some], self.splits[some]),
                tokens=tokens,
            )

    def to_torch(self) -> torch.Tensor:
        """Return the features as a sparse CSR tensor of [tokens, columns], in float32."""
        shape = len(self.ids), len(self.layer)
        return torch.sparse_csr_tensor(self.tok_ptr, self.col.long(), self.val.float(), shape, check_invariants=False)

    def to_scipy(self) -> Any:
        """Return the features as a `scipy.sparse.csr_matrix` of [tokens, columns]."""
        from scipy.sparse import csr_matrix

        arrays = tuple(tensor.cpu().numpy() for tensor in (self.val.float(), self.col, self.tok_ptr))
        return csr_matrix(arrays, shape=(len(self.ids), len(self.layer)))

    def _is_sound(self) -> bool:
        limits = [(self.col, 0, len(self.layer)), (self.labels, -1, len(self.topics)), (self.roles, 0, len(ROLES))]
        limits += [(self.splits, 0, len(SPLITS)), (self.lengths, 0, 2**31), (self.tok_ptr.diff(), 0, 2**31)]
        return (
            all(getattr(self, name).dtype == dtype and getattr(self, name).ndim == 1 for name, dtype in ARRAYS.items())
            and len(self.col) == len(self.val) == self.tok_ptr[-1].item()
            and len(self.ids) == len(self.labels) == len(self.roles) == len(self.tok_ptr) - 1 == self.manifest.tokens
            and (len(self.lengths), self.lengths.sum().item()) == (len(self.splits), len(self.ids))
            and len(self.layer) == len(self.feature) == self.manifest.columns
            and all(
                least <= int(tensor.min()) and int(tensor.max()) < end for tensor, least, end in limits if len(tensor)
            )
        )


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    reject_lfs_pointer(path)
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({reason(error)}); restore it, or make it again.") from None


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Write a safetensors file atomically. `save_file` would hide a full disk's error inside one of its own."""
    staged = path.with_name("next")
    staged.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
    staged.replace(path)


def _ranges(starts: torch.Tensor, stops: torch.Tensor, total: int) -> torch.Tensor:
    """Concatenate the ranges from each start up to its stop."""
    sizes = stops - starts
    shifts = (stops - sizes.cumsum(0)).repeat_interleave(sizes, output_size=total)
    return shifts + torch.arange(total, device=starts.device)
