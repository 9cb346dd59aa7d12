"""From the lossy flags to a config, and on to the core's thresholds; and the core's counts of what they did."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import HEAD_SPARSITY, LEVELS, PROJECTIONS, LayerCalibration, LayerWork, LossyConfig
from trimtab.engine.packing import can_skip, is_quantized, packed_bytes
from trimtab.errors import InputError
from trimtab.values import count_of, share_of

PROTECTED = 0.15  # of the layers, at each end
ADAPTIVE_CHOICE = 2  # candidates for each layer that may be skipped: one is skipped by the half with the least update
DEFAULT_SKIP_RATE = "10%"


def skippable(depth: int) -> range:
    protected = math.ceil(PROTECTED * depth)
    return range(protected, depth - protected)


def can_be_sparse(model: GgufModel) -> bool:
    return any(is_quantized(layer.mlp.experts[0].gate_up) for layer in model.layers)


def skipping_projections(model: GgufModel) -> list[str]:
    """Return the projections whose weights sparsity can leave unread, in at least one layer."""
    layers = [(layer.qkv, layer.out, *layer.mlp.experts[0]) for layer in model.layers]
    return [name for name, *matrices in zip(PROJECTIONS, *layers, strict=True) if any(map(can_skip, matrices))]


def skippable_share(model: GgufModel) -> float:
    """Return the share of the bytes that a token reads in the layers, which are in types that can be left unread."""
    matrices = [matrix for layer in model.layers for matrix in layer.matrices(active_only=True)]
    return sum(map(packed_bytes, filter(can_skip, matrices))) / sum(map(packed_bytes, matrices))


def checked(config: LossyConfig, model: GgufModel) -> LossyConfig:
    """Return the config, or raise if it has a technique that cannot work on this model."""
    if any(config.sparsities) and not can_be_sparse(model):
        raise InputError("--sparsity skips only quantized weights, and this file's are floats; use q8_0 or q4_0.")
    if config.shortlist and not is_quantized(model.head):
        raise InputError("--shortlist needs a quantized head, and this file's is floats; use q8_0 or q4_0.")
    if config.skip_experts and model.hparams.active == 1:
        raise InputError("--skip-experts needs a model whose tokens take several experts; leave it out.")
    return config


class LossyFlags(NamedTuple):
    """The flags of the lossy techniques, as the user wrote them."""

    sparsity: str | None
    skip_layers: str | None
    max_skip_rate: str | None
    skip_experts: str | None
    shortlist: int | None

    def most_skipped(self, depth: int) -> int:
        return min(count_of(self.max_skip_rate or DEFAULT_SKIP_RATE, depth), len(skippable(depth)))

    def applied_to(self, config: LossyConfig, model: GgufModel) -> LossyConfig:
        """Return the config with each flag in place of its own technique's fields."""
        changes: dict[str, Any] = {}
        depth = model.hparams.depth
        strategy = self.skip_layers or config.skip_layers or "off"
        if self.sparsity:
            share = share_of(self.sparsity)
            if share > LEVELS[-1]:
                raise InputError(f"--sparsity {self.sparsity} leaves nothing to compute with; give at most 95%.")
            changes |= {f"{name}_sparsity": share for name in PROJECTIONS}
        if self.skip_layers or self.max_skip_rate:
            most = min(self.most_skipped(depth), depth if self.skip_layers else config.most_skipped)
            if self.skip_layers and strategy != "off" and not most:
                rate = self.max_skip_rate or DEFAULT_SKIP_RATE
                cure = "raise --max-skip-rate" if skippable(depth) else "leave --skip-layers out"
                raise InputError(f"--max-skip-rate {rate} lets none of this model's {depth} layers be skipped; {cure}.")
            skips = most and strategy != "off"
            changes |= {"skip_layers": strategy if skips else None, "most_skipped": most if skips else 0}
        if self.skip_experts:
            changes["skip_experts"] = share_of(self.skip_experts)
        if self.shortlist is not None:
            sparsity = config.head_sparsity or HEAD_SPARSITY
            changes |= {"shortlist": self.shortlist, "head_sparsity": sparsity if self.shortlist else 0}
        return checked(config | LossyConfig(**changes), model)


class LossyThresholds:
    """A config, resolved against a calibration into the thresholds that the core compares with."""

    def __init__(self, depth: int, config: LossyConfig, calibration: Sequence[LayerCalibration] = ()) -> None:
        self.config = config
        self.layers = ffi.new("LayerThresholds[]", depth)
        for layer, found in zip(self.layers, calibration, strict=False):
            layer.thresholds = [
                float(np.interp(share, [0, *LEVELS], [0, *thresholds]))
                for share, thresholds in zip(config.sparsities, found.thresholds, strict=True)
            ]
        most = min(config.most_skipped, len(skippable(depth)))
        for index, below in _skipped_below(depth, config, most, calibration).items():
            self.layers[index].skip_below = below
        self.core = ffi.new("LossyThresholds *", [self.layers, most, config.skip_experts])

    @property
    def digest(self) -> str:
        """A hash of the thresholds, by which a receipt names their calibration."""
        return hashlib.sha256(ffi.buffer(self.layers)).hexdigest()[:16]

    @property
    def changes_states(self) -> bool:
        return any(self.config.sparsities) or bool(self.core.most_skipped or self.core.least_gate)


def _skipped_below(
    depth: int, config: LossyConfig, most: int, calibration: Sequence[LayerCalibration]
) -> dict[int, float]:
    """Return, for each layer that may be skipped, the update ratio under which it is."""
    middle = skippable(depth)
    if not config.skip_layers:
        return {}
    if config.skip_layers == "static":
        return {middle[(2 * number + 1) * len(middle) // (2 * most)]: math.inf for number in range(most)}
    cheapest = sorted(middle, key=lambda index: calibration[index].loss or 0)
    if config.skip_layers == "calibrated":
        return dict.fromkeys(cheapest[:most], math.inf)
    return {index: calibration[index].update_ratio for index in cheapest[: ADAPTIVE_CHOICE * most]}


class Tally:
    """Histograms of each layer's inputs, and counts of the work that it skipped."""

    def __init__(self, depth: int) -> None:
        self.core = ffi.new("Tally[]", depth)

    def calibration(self) -> list[LayerCalibration]:
        return [
            LayerCalibration(
                thresholds=[_quantiles(_counts(magnitude), LEVELS) for magnitude in layer.magnitudes],
                update_ratio=_quantiles(_counts(layer.update_ratios), [0.5])[0],
            )
            for layer in self.core
        ]

    def work(self) -> list[LayerWork]:
        return [
            LayerWork(
                sparsity={
                    name: layer.unread[number] / max(1, int(_counts(layer.magnitudes[number]).sum()))
                    for number, name in enumerate(PROJECTIONS)
                },
                skipped=1 - layer.runs / max(1, int(_counts(layer.update_ratios).sum())),
                experts=layer.experts / max(1, layer.runs),
            )
            for layer in self.core
        ]


def _counts(histogram: object) -> NDArray[np.int64]:
    return np.frombuffer(ffi.buffer(histogram), np.int64)


def _quantiles(counts: NDArray[np.int64], shares: Sequence[float]) -> list[float]:
    largest = np.float32(1e38).view(np.uint32)
    edges = np.minimum(np.arange(lib.BINS + 1, dtype=np.uint32) << 19, largest).view(np.float32)
    below = np.concatenate([[0], counts.cumsum()])
    return [float(f"{value:.4g}") for value in np.interp(np.multiply(shares, below[-1]), below, edges)]
