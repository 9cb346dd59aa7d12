"""The JSON that a cache and a probe are stored with: what made them, and what was measured."""

from typing import Literal

from pydantic import BaseModel, Field

from trimtab.evaluate.features import Reconstruction

CACHE = "cache.json"
PROBE = "probe.json"
PROBE_WEIGHTS = "probe.safetensors"


class SaeSelection(BaseModel):
    """Which SAEs were asked for."""

    sae: list[str]
    layers: list[int] = []
    width: str | None = None
    l0: str | None = None


class FeatureOrigin(BaseModel):
    """Enough to compute the same features again, and to notice if that would give others."""

    model: str  # a hub name, or an absolute path
    revision: str | None
    fingerprint: str
    choice: SaeSelection  # the stored name
    sae_sha256: list[str]
    top_k: int = Field(ge=1)


class Losses(BaseModel):
    """Shares of all the times that a feature fired, and of the sum of those values."""

    lost_to_top_k: float
    lost_to_cap: float
    value_lost_to_top_k: float
    value_lost_to_cap: float
    overflowed: int  # values beyond float16, which are stored as its largest


class CachedLayer(Losses, Reconstruction):
    columns: int


class CacheSummary(Losses):
    records: int
    tokens: int
    columns: int
    topics: list[str]
    splits: dict[str, int]  # records in each
    layers: list[CachedLayer]


class CacheManifest(CacheSummary):
    format_version: Literal[1] = 1
    trimtab_version: str
    origin: FeatureOrigin
    data: list[str]
    data_sha256: str
    seed: int
    cap: int
    shards: int = Field(ge=1)


class ProbeManifest(BaseModel):
    format_version: Literal[1] = 1
    trimtab_version: str
    origin: FeatureOrigin
    topics: list[str] = Field(min_length=1)
    chats: bool  # whether it learnt from chats, so that new text should be a turn of one
