"""Reads what `tune` stores in a GGUF, as JSON under one key."""

import hashlib
import json

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import Data, LayerCalibration, LossyConfig
from trimtab.errors import InputError, reason
from trimtab.formats.gguf.header import Gguf
from trimtab.system.manifests import check_version
from trimtab.system.terminal import note

KEY = "trimtab.tuning"
FORMAT_VERSION = 1


class Tuning(Data):
    format_version: int = FORMAT_VERSION
    tensors: str  # their `signature`
    setting: LossyConfig
    calibration: list[LayerCalibration]
    max_kl: float
    kl: float
    speedup: float


def signature(file: Gguf) -> str:
    """Hash the tensors' names, types and shapes. llama-quantize copies a tuning to weights that it does not fit."""
    listed = sorted((tensor.name, tensor.type, tensor.shape) for tensor in file.tensors.values())
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:16]


def read_tuning(model: GgufModel) -> Tuning | None:
    file = model.file
    if KEY not in file.metadata:
        return None
    try:
        stored = json.loads(file.metadata[KEY])
        check_version(f"The tuning in {file.path}, which --exact ignores,", stored, FORMAT_VERSION)
        tuning = Tuning.model_validate(stored)
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(file, reason(error)) from None
    if tuning.tensors != signature(file):
        note("The file's tensors have changed since it was tuned, so its tuning is ignored; tune it again.")
        return None
    if len(tuning.calibration) != model.hparams.depth:
        raise _damaged(file, f"it has {len(tuning.calibration)} of {model.hparams.depth} layers")
    return tuning


def _damaged(file: Gguf, how: str) -> InputError:
    return InputError(f"{file.path} has a damaged tuning ({how}); tune it again, or give --exact.")
