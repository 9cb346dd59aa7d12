"""One pass that records what every layer, expert and neuron does on the calibration rows."""

import torch

from trimtab.data.splits import Calibration
from trimtab.errors import InputError
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.layer import Decoded, Routing, Running, Visit
from trimtab.layerwise.model import Halfway, LayerwiseModel, Pass, mix
from trimtab.prune.objective import calibration_pass, relative_weights
from trimtab.prune.observations import Observations, Origin, Statistics


def observe(layerwise: LayerwiseModel, calibration: Calibration, journal: Journal) -> Observations:
    checkpoint, (forward, weights) = layerwise.checkpoint, calibration_pass(layerwise, calibration)
    layers = range(len(checkpoint.layers))
    walk, states = journal.walk("observe", layers, "Observing"), forward.embed()
    states = walk.carried("states", states) or states
    for index in walk:
        states, statistics = _observe_layer(forward, layerwise.load(index), states, weights)
        if not statistics["influence"].isfinite():
            raise InputError(f"{checkpoint.source.name} gives non-finite states at layer {index}; restore its weights.")
        walk.finish(statistics, **({"states": states} if index < layers[-1] else {}))
    origin = Origin(
        model=checkpoint.source.public_name,
        fingerprint=checkpoint.source.fingerprint,
        calibration_tokens=calibration.tokens,
        calibration_records=calibration.records,
        layers=len(layers),
    )
    return Observations(origin, [walk.result(index) for index in layers])


def _observe_layer(
    forward: Pass, layer: Running, before: ChunkedTensor, weights: ChunkedTensor
) -> tuple[ChunkedTensor, Statistics]:
    """The states after the layer, and its statistics."""
    halfway = forward.attend(layer, before)
    tally = _Tally(layer, halfway.routing)
    after = forward.join(layer, before, halfway.rest, mix(layer, halfway, tally.add))
    statistics = tally.neuron_statistics()
    cosines = before.total(lambda first, second: torch.cosine_similarity(first.float(), second.float()).sum(), after)
    statistics["influence"] = 1 - cosines / weights.total(lambda chunk: torch.ones_like(chunk).sum())
    if layer.layer.experts:
        statistics |= tally.expert_statistics(relative_weights(weights, before, after))
    if layer.layer.shared:
        alone, routing = layer.with_mlps(list(layer.layer.shared)), Routing.dense(halfway.inputs)
        tally = _Tally(alone, routing)
        mix(alone, Halfway(halfway.rest, halfway.inputs, routing), tally.add)
        statistics |= {f"shared_{name}": value for name, value in tally.neuron_statistics().items()}
    return after, statistics


class _Tally:
    """Counts what each expert does with the tokens that the real router sends it."""

    def __init__(self, layer: Running, routing: Routing) -> None:
        count, width = len(layer.layer.mlps), layer.layer.mlps[0].width
        self.routing, self.norms = routing, routing.gates.map(torch.zeros_like)
        self.energy, self.active = torch.zeros(2, count, width, dtype=torch.float64, device=layer.device)
        self.largest = torch.zeros(count, dtype=torch.float64, device=layer.device)
        self.visits = self._by_expert(routing.gates.map(torch.ones_like))
        self._column_energy: dict[int, torch.Tensor] = {}

    def add(
        self,
        number: int,
        visit: Visit,
        expert: Decoded,
        projected: torch.Tensor,
        values: torch.Tensor,
        written: torch.Tensor,
    ) -> None:
        if number not in self._column_energy:
            self._column_energy = {number: expert.down.float().square().sum(0)}
        self.active[number] += (projected[:, expert.mlp.heldout_rows] > 0).sum(0, dtype=torch.int32)
        self.energy[number] += visit.gates[:, 0].square() @ values.float().square() * self._column_energy[number]
        self.largest[number] = torch.maximum(self.largest[number], written.max())
        slots = torch.nn.functional.one_hot(visit.slots, self.norms.width)
        self.norms.add_rows(visit.chunk, visit.tokens, slots * written.norm(dim=-1, keepdim=True, dtype=torch.float32))

    def neuron_statistics(self) -> Statistics:
        visits = self.visits.clamp(min=1)[:, None]
        return {
            "neuron_importance": (ranks.total(self.energy) / visits).sqrt().float(),
            "neuron_activity": (ranks.total(self.active) / visits).float(),
        }

    def expert_statistics(self, weights: ChunkedTensor) -> Statistics:
        saliency, visits = self.norms.map(torch.mul, self.routing.gates), self.visits.clamp(min=1)
        saliency_sum, norm_sum = self._by_expert(saliency), self._by_expert(self.norms)
        return {
            "expert_frequency": self.visits.long(),
            "expert_saliency": saliency_sum / visits,
            "expert_saliency_sum": saliency_sum,
            "expert_output_norm": norm_sum / visits,
            "expert_output_norm_sum": norm_sum,
            "expert_gate_sum": self._by_expert(self.routing.gates),
            "expert_max_activation": torch.stack(ranks.everyones(self.largest.cpu())).amax(0),
            "expert_energy": self._by_expert(saliency.map(lambda values, factor: values.square() * factor, weights)),
        }

    def _by_expert(self, values: ChunkedTensor) -> torch.Tensor:
        """The sums of a [tokens, k] column."""

        def sums(chunk: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(self.largest).index_add_(0, experts.flatten(), chunk.flatten().double())

        return values.total(sums, self.routing.experts)
