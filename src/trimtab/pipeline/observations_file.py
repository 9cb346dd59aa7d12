"""Saves and loads the file of `trimtab observe`."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from trimtab.errors import InputError, reason
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.shards import read_headers
from trimtab.prune.observations import FORMAT_VERSION, Observations, Origin, Statistics
from trimtab.system.manifests import check_version
from trimtab.system.private import signed

HEADER_KEY = "trimtab.observations"
AGAIN = "observe the model again."


def save_observations(observations: Observations, path: Path) -> None:
    tensors = {}
    for index, statistics in enumerate(observations.layers):
        for name, values in statistics.items():
            tensors[f"{index}.{name}"] = values
    origin = observations.origin
    origin = origin.model_copy(update={"calibration_records": signed(origin.calibration_records)})
    path.write_bytes(save(tensors, metadata={HEADER_KEY: origin.model_dump_json()}))


def load_observations(path: Path, checkpoint: Checkpoint) -> Observations:
    source = checkpoint.source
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
    read_headers(path)  # which refuses a tail of zeros
    depth = len(checkpoint.layers)
    if origin.layers != depth:
        raise InputError(f"{path} does not cover the {depth} layers of {source.name}; {AGAIN}")
    names = {key.partition(".")[2] for key in tensors}
    layers = [Statistics() for _ in range(depth)]
    for index, statistics in enumerate(layers):
        for name, shape in _shapes(checkpoint.meta_layer(index), names).items():
            key = f"{index}.{name}"
            values = tensors.pop(key, None)
            if values is None or values.shape != shape:
                raise InputError(f"{path} is damaged: it has no {key} of {list(shape)}; {AGAIN}")
            statistics[name] = rankable(values, f"{path}: {key}")
    if tensors:
        key = next(iter(tensors))
        raise InputError(f"{path} is damaged: {source.name} has no place for its {key[:64]!r}; {AGAIN}")
    return Observations(origin, layers)


def rankable(values: Tensor, origin: str) -> Tensor:
    """Return a saved statistic in float32 or float64. Refuse one that is not an array of real numbers."""
    if values.is_complex() or values.is_quantized or values.is_meta or values.layout != torch.strided:
        raise InputError(f"{origin} is not a plain tensor of real numbers; {AGAIN}")
    values = values.detach().to(torch.float32 if values.dtype == torch.float32 else torch.float64, copy=True)
    if values.isnan().any():
        raise InputError(f"{origin} holds NaN, which cannot be ranked; {AGAIN}")
    return values


def _shapes(layer: Layer, names: set[str]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the statistics that a layer must have, in a file where some layer has each of `names`."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names & {"influence"}, ())
    for name in sorted(names):
        if name.startswith("expert_") and layer.experts:
            shapes[name] = (len(layer.experts),)
        for prefix, mlps in (("", layer.mlps), ("shared_", layer.shared)):
            if name.startswith("neuron_") and mlps:
                shapes[prefix + name] = (len(mlps), mlps[0].width)
    return shapes
