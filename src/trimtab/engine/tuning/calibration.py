"""Finds each layer's thresholds, and what skipping it loses."""

import math
from collections.abc import Sequence

from trimtab.engine.lossy_config import LayerCalibration, LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.shortcuts import Shortcuts, skippable
from trimtab.engine.tuning.measuring import Sample, losses, tally_of
from trimtab.errors import InputError
from trimtab.terminal import note

LOSS_TOKENS = 256  # every layer takes a pass over them


def calibrate(engine: Engine, samples: Sequence[Sample], with_losses: bool) -> list[LayerCalibration]:
    note("Calibrating thresholds")
    layers = tally_of(engine, samples).calibration()
    if not with_losses:
        return layers
    note("Measuring what each layer's skipping loses")
    middle, few = skippable(len(layers)), [samples[0]]
    for sample in samples[1:]:
        if sum(len(one.generated) for one in few) < LOSS_TOKENS:
            few.append(sample)
    for index, figures in zip(middle, losses(engine, few, [_without(len(layers), one) for one in middle]), strict=True):
        if not math.isfinite(figures.kl):
            raise InputError("The model's logits are not finite, so it is damaged; download or export it again.")
        layers[index] = layers[index].model_copy(update={"loss": round(figures.kl, 6)})
    return layers


def _without(depth: int, index: int) -> Shortcuts:
    shortcuts = Shortcuts(depth, LossyConfig(most_skipped=1))
    shortcuts.layers[index].skip_below = math.inf
    return shortcuts
