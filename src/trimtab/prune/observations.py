"""Records what a layer, and each of its experts and neurons, does on the calibration rows."""

from dataclasses import dataclass

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.experts import Activations, run_mlps
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import Pass
from trimtab.layerwise.routing import ExpertTokens, Routing
from trimtab.layerwise.token_weights import relative_weights

FORMAT_VERSION = 2  # in 1, the records' keys were not signed
MOST_TOKENS = 2**53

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


def observe_layer(
    forward: Pass, layer: LoadedLayer, before: ChunkedTensor, weights: ChunkedTensor
) -> tuple[ChunkedTensor, Statistics]:
    """Run a layer. Return the states after it, and its statistics."""
    attention = forward.attend(layer, before)
    observer = _Observer(layer, attention.routing)
    outputs = run_mlps(layer, attention, observer.add)
    after = forward.join(layer, before, attention.rest, outputs)
    del outputs

    statistics = observer.neuron_statistics() if layer.layer.mlps else {}
    cosines = before.total(lambda first, second: torch.cosine_similarity(first.float(), second.float()).sum(), after)
    tokens = weights.total(lambda chunk: torch.ones_like(chunk).sum())
    statistics["influence"] = 1 - cosines / tokens
    if layer.layer.experts:
        statistics |= observer.expert_statistics(relative_weights(weights, before, after))
    if layer.layer.shared:
        shared = layer.with_mlps(list(layer.layer.shared))
        routing = Routing.dense(attention.inputs)
        observer = _Observer(shared, routing)
        run_mlps(shared, attention._replace(routing=routing), observer.add)
        statistics |= {f"shared_{name}": values for name, values in observer.neuron_statistics().items()}
    return after, statistics


class _Observer:
    """Accumulates what each expert does with the tokens that the real router sends it."""

    def __init__(self, layer: LoadedLayer, routing: Routing) -> None:
        count = max(1, len(layer.layer.mlps))
        self.routing = routing
        self.norms = routing.gates.map(torch.zeros_like)
        self.energy = torch.zeros(count, layer.layer.width, dtype=torch.float64, device=layer.device)
        self.active = torch.zeros_like(self.energy)
        self.largest = torch.zeros(count, dtype=torch.float64, device=layer.device)
        self.counts = self._by_expert(routing.gates.map(torch.ones_like))
        self._column_energy: dict[int, Tensor] = {}

    def add(self, activations: Activations, routed: ExpertTokens) -> None:
        number, expert, _, projected, neurons, outputs = activations
        if number not in self._column_energy:
            self._column_energy = {number: expert.down.float().square().sum(0)}
        self.active[number] += (projected[:, expert.mlp.gate_rows] > 0).sum(0, dtype=torch.int32)
        self.energy[number] += routed.gates[:, 0].square() @ neurons.float().square() * self._column_energy[number]
        self.largest[number] = torch.maximum(self.largest[number], outputs.max())
        slots = torch.nn.functional.one_hot(routed.slots, self.norms.width)
        norms = outputs.norm(dim=-1, keepdim=True, dtype=torch.float32)
        self.norms.add_rows(routed.chunk, routed.tokens, slots * norms)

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
