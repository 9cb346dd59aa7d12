"""The pass that records what every layer, expert and neuron does on the calibration rows, and the file it saves."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from trimtab.data.calibration import Calibration
from trimtab.errors import InputError, reason
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.layer import DecodedMlp, ExpertTokens, LoadedLayer, Routing
from trimtab.layerwise.model import AttentionOutput, LayerwiseModel, Pass, mix
from trimtab.layerwise.token_weights import calibration_pass, relative_weights
from trimtab.models.shards import read_headers
from trimtab.system.manifests import check_version
from trimtab.system.private import signed

FORMAT_VERSION = 2  # in 1, the records' keys were not signed
HEADER_KEY = "trimtab.observations"
MOST_TOKENS = 2**53
AGAIN = "observe the model again."

Statistics = dict[str, Tensor]  # one layer's, by name, as docs/reference/formats.md lists them


class Origin(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    fingerprint: str
    calibration_tokens: int = Field(ge=0, le=MOST_TOKENS)
    calibration_records: list[str]
    layers: int


@dataclass(frozen=True)
class Observations:
    origin: Origin
    layers: list[Statistics]
    imported: bool = False  # from REAP, which knows neither the model nor the records

    def save(self, path: Path) -> None:
        tensors = {f"{index}.{name}": value for index, layer in enumerate(self.layers) for name, value in layer.items()}
        origin = self.origin.model_copy(update={"calibration_records": signed(self.origin.calibration_records)})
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
    for key in tensors:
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


def observe_layers(layerwise: LayerwiseModel, calibration: Calibration, journal: Journal) -> Observations:
    checkpoint = layerwise.checkpoint
    forward, weights = calibration_pass(layerwise, calibration)
    layers = range(len(checkpoint.layers))
    loop = journal.loop("observe", layers, "Observing")
    states = forward.embed()
    states = loop.carried("states", states) or states
    for index in loop:
        states, statistics = _observe_layer(forward, layerwise.load(index), states, weights)
        if not statistics["influence"].isfinite():
            raise InputError(f"{checkpoint.source.name} gives non-finite states at layer {index}; restore its weights.")
        loop.finish(statistics, **({"states": states} if index < layers[-1] else {}))
    origin = Origin(
        model=checkpoint.source.public_name,
        fingerprint=checkpoint.source.fingerprint,
        calibration_tokens=calibration.tokens,
        calibration_records=sorted(calibration.keys),
        layers=len(layers),
    )
    return Observations(origin, [loop.result(index) for index in layers])


def _observe_layer(
    forward: Pass, layer: LoadedLayer, before: ChunkedTensor, weights: ChunkedTensor
) -> tuple[ChunkedTensor, Statistics]:
    """Return the states after the layer, and its statistics."""
    halfway = forward.attend(layer, before)
    observer = _Observer(layer, halfway.routing)
    after = forward.join(layer, before, halfway.rest, mix(layer, halfway, observer.add))
    statistics = observer.neuron_statistics() if layer.layer.mlps else {}
    cosines = before.total(lambda first, second: torch.cosine_similarity(first.float(), second.float()).sum(), after)
    statistics["influence"] = 1 - cosines / weights.total(lambda chunk: torch.ones_like(chunk).sum())
    if layer.layer.experts:
        statistics |= observer.expert_statistics(relative_weights(weights, before, after))
    if layer.layer.shared:
        alone = layer.with_mlps(list(layer.layer.shared))
        routing = Routing.dense(halfway.inputs)
        observer = _Observer(alone, routing)
        mix(alone, AttentionOutput(halfway.rest, halfway.inputs, routing), observer.add)
        statistics |= {f"shared_{name}": value for name, value in observer.neuron_statistics().items()}
    return after, statistics


class _Observer:
    """An observer accumulates what each expert does with the tokens that the real router sends it."""

    def __init__(self, layer: LoadedLayer, routing: Routing) -> None:
        count = max(1, len(layer.layer.mlps))
        width = layer.layer.width
        self.routing = routing
        self.norms = routing.gates.map(torch.zeros_like)
        self.energy, self.active = torch.zeros(2, count, width, dtype=torch.float64, device=layer.device)
        self.largest = torch.zeros(count, dtype=torch.float64, device=layer.device)
        self.counts = self._by_expert(routing.gates.map(torch.ones_like))
        self._column_energy: dict[int, Tensor] = {}

    def add(
        self, number: int, visit: ExpertTokens, expert: DecodedMlp, projected: Tensor, values: Tensor, outputs: Tensor
    ) -> None:
        if number not in self._column_energy:
            self._column_energy = {number: expert.down.float().square().sum(0)}
        self.active[number] += (projected[:, expert.mlp.gate_rows] > 0).sum(0, dtype=torch.int32)
        self.energy[number] += visit.gates[:, 0].square() @ values.float().square() * self._column_energy[number]
        self.largest[number] = torch.maximum(self.largest[number], outputs.max())
        slots = torch.nn.functional.one_hot(visit.slots, self.norms.width)
        self.norms.add_rows(visit.chunk, visit.tokens, slots * outputs.norm(dim=-1, keepdim=True, dtype=torch.float32))

    def neuron_statistics(self) -> Statistics:
        counts = self.counts.clamp(min=1)[:, None]
        return {
            "neuron_importance": (ranks.all_reduce(self.energy) / counts).sqrt().float(),
            "neuron_activity": (ranks.all_reduce(self.active) / counts).float(),
        }

    def expert_statistics(self, weights: ChunkedTensor) -> Statistics:
        saliency = self.norms.map(torch.mul, self.routing.gates)
        counts = self.counts.clamp(min=1)
        saliency_sum = self._by_expert(saliency)
        norm_sum = self._by_expert(self.norms)
        return {
            "expert_frequency": self.counts.long(),
            "expert_saliency": saliency_sum / counts,
            "expert_saliency_sum": saliency_sum,
            "expert_output_norm": norm_sum / counts,
            "expert_output_norm_sum": norm_sum,
            "expert_gate_sum": self._by_expert(self.routing.gates),
            "expert_max_activation": torch.stack(ranks.all_gather(self.largest.cpu())).amax(0),
            "expert_energy": self._by_expert(saliency.map(lambda values, factor: values.square() * factor, weights)),
        }

    def _by_expert(self, values: ChunkedTensor) -> Tensor:
        """Return each expert's sum, [experts], of values that are [tokens, k]."""

        def sums(chunk: Tensor, experts: Tensor) -> Tensor:
            return torch.zeros_like(self.largest).index_add_(0, experts.flatten(), chunk.flatten().double())

        return values.total(sums, self.routing.experts)
