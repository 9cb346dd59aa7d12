"""Turns a lossy setting into thresholds."""

from trimtab.data.files import read_data
from trimtab.data.rows import RowMaker
from trimtab.engine.lossy import LossyThresholds
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.tuned import Tuning
from trimtab.engine.tuning.measuring import calibrate, samples_of
from trimtab.errors import InputError
from trimtab.system.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

SAMPLE_TOKENS = 512


def calibrated(
    config: LossyConfig, tuning: Tuning | None, engine: Engine, tokenizer: GgufTokenizer, context: int
) -> LossyThresholds:
    """Return the config's thresholds, from the file's calibration, or what that lacks from a built-in sample."""
    stored = tuning.calibration if tuning else []
    lacks_losses = config.needs_losses and all(layer.loss is None for layer in stored)
    if not (lacks_losses or (any(config.sparsities) and not stored)):
        return LossyThresholds(engine.hparams.depth, config, stored)
    note(
        "The file has no calibration for that, so a built-in sample stands in; `trimtab tune` stores one of your text."
    )
    maker = RowMaker(tokenizer, context, len(tokenizer.tokens))
    [dataset] = read_data(["sample:python"])
    records = sorted(dataset.records, key=lambda record: (record.domain, record.key))  # receipts rely on this order
    samples = samples_of(records, maker, SAMPLE_TOKENS)
    if not samples:
        raise InputError(f"A context of {context} leaves nothing to calibrate on; raise --context.")
    calibration = calibrate(engine, samples, config.needs_losses)
    engine.cache.rewind(0)
    kept = [layer.model_copy(update={"loss": new.loss}) for layer, new in zip(stored, calibration, strict=False)]
    return LossyThresholds(engine.hparams.depth, config, kept or calibration)
