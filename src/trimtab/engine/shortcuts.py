"""A setting, as the thresholds that the core takes; and the core's counts of what they did."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import LEVELS, PROJECTIONS, LayerCalibration, LayerWork, LossyConfig
from trimtab.engine.packing import is_quantized

PROTECTED = 0.15  # of the layers, at each end
ADAPTIVE_CHOICE = 2  # candidates for each layer that may be skipped: one is skipped by the half that stir least


def skippable(depth: int) -> range:
    protected = math.ceil(PROTECTED * depth)
    return range(protected, depth - protected)


def can_be_sparse(plan: GgufModel) -> bool:
    return any(is_quantized(layer.experts[0][0]) for layer in plan.layers)


class Shortcuts:
    def __init__(self, depth: int, setting: LossyConfig, calibration: Sequence[LayerCalibration] = ()) -> None:
        self.setting, self.layers = setting, ffi.new("LayerShortcuts[]", depth)
        for layer, found in zip(self.layers, calibration, strict=False):
            layer.thresholds = [
                float(np.interp(share, [0, *LEVELS], [0, *thresholds]))
                for share, thresholds in zip(setting.sparsities, found.thresholds, strict=True)
            ]
        most = min(setting.most_skipped, len(skippable(depth)))
        for index, below in _skipped_below(depth, setting, most, calibration).items():
            self.layers[index].skip_below = below
        self.core = ffi.new("Shortcuts *", [self.layers, most, setting.skip_experts])

    @property
    def digest(self) -> str:
        """Of the thresholds, which come from a calibration."""
        return hashlib.sha256(ffi.buffer(self.layers)).hexdigest()[:16]

    @property
    def changes_states(self) -> bool:
        return any(self.setting.sparsities) or bool(self.core.most_skipped or self.core.least_gate)


def _skipped_below(
    depth: int, setting: LossyConfig, most: int, calibration: Sequence[LayerCalibration]
) -> dict[int, float]:
    """For each layer that may be skipped, the stir under which it is."""
    middle = skippable(depth)
    if not setting.skip_layers:
        return {}
    if setting.skip_layers == "static":
        return {middle[(2 * number + 1) * len(middle) // (2 * most)]: math.inf for number in range(most)}
    cheapest = sorted(middle, key=lambda index: calibration[index].loss or 0)
    if setting.skip_layers == "calibrated":
        return dict.fromkeys(cheapest[:most], math.inf)
    return {index: calibration[index].stir for index in cheapest[: ADAPTIVE_CHOICE * most]}


class Tally:
    def __init__(self, depth: int) -> None:
        self.core = ffi.new("Tally[]", depth)

    def calibration(self) -> list[LayerCalibration]:
        return [
            LayerCalibration(
                thresholds=[_quantiles(_counts(one), LEVELS) for one in layer.magnitudes],
                stir=_quantiles(_counts(layer.stirs), [0.5])[0],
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
                skipped=1 - layer.runs / max(1, int(_counts(layer.stirs).sum())),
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
