"""What one pass over the calibration rows recorded, and the file that stores it."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from trimtab.errors import InputError, reason
from trimtab.manifests import check_version
from trimtab.models.source import Source

FORMAT_VERSION = 1
HEADER_KEY = "trimtab.observations"

Statistics = dict[str, torch.Tensor]  # one layer's, by name, as docs/formats.md lists them


class Origin(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    fingerprint: str
    calibration_tokens: int
    calibration_records: list[str]
    layers: int


@dataclass(frozen=True)
class Observations:
    origin: Origin
    layers: list[Statistics]
    imported: bool = False  # from REAP, which knows neither the model nor the records

    def save(self, path: Path) -> None:
        tensors = {f"{index}.{name}": value for index, layer in enumerate(self.layers) for name, value in layer.items()}
        path.write_bytes(save(tensors, metadata={HEADER_KEY: self.origin.model_dump_json()}))


def load_observations(path: Path, source: Source) -> Observations:
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {})[HEADER_KEY]
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        check_version(path, json.loads(header), FORMAT_VERSION)
        origin = Origin.model_validate_json(header)
    except (OSError, SafetensorError, KeyError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not an observations file ({reason(error)}); `trimtab observe` makes one, and so does REAP."
        ) from None
    if origin.fingerprint != source.fingerprint:
        raise InputError(f"{path} was observed on {origin.model}, whose weights differ; observe {source.name} itself.")
    layers: list[Statistics] = [{} for _ in range(origin.layers)]
    for key, value in tensors.items():
        index, name = key.split(".")
        layers[int(index)][name] = value
    return Observations(origin, layers)
