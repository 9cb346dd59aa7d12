"""Settings of the engine's lossy techniques."""

import functools

from tests.support.ggufs import IDS, load
from trimtab.engine.lossy import LossyThresholds, Tally
from trimtab.engine.lossy_config import LossyConfig

SPARSE = dict.fromkeys(("qkv_sparsity", "out_sparsity", "gate_up_sparsity", "down_sparsity"), 0.4)
EVERYTHING = SPARSE | {"skip_layers": "adaptive", "most_skipped": 2, "skip_experts": 0.4}
EVERYTHING |= {"shortlist": 20, "head_sparsity": 0.5}


@functools.cache
def calibration(file):
    engine = load(file)
    tally = Tally(engine.hparams.depth)
    engine.feed(IDS, tally=tally)
    return [layer.model_copy(update={"loss": -index}) for index, layer in enumerate(tally.calibration())]


def thresholds_of(file, **config):
    return LossyThresholds(len(calibration(file)), LossyConfig(**config), calibration(file))
