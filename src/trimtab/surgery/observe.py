"""One pass that records what every layer, expert and neuron does on the calibration rows."""

import torch
from torch import nn

from trimtab.checkpoint.layout import Tensors
from trimtab.corpus.splits import Calibration
from trimtab.errors import InputError
from trimtab.stream.model import Pass, Stream
from trimtab.surgery.mlp import Mlp, Routing
from trimtab.surgery.objective import relative_weights, token_weights
from trimtab.surgery.observations import Observations, Origin
from trimtab.terminal import progress


def observe(stream: Stream, calibration: Calibration) -> Observations:
    checkpoint, rows = stream.checkpoint, calibration.rows
    states, forward = stream.embed(rows)
    weights = token_weights(rows, stream.device)
    layers = []
    for index in progress(range(len(checkpoint.layers)), "Observing"):
        states, statistics = _observe_layer(stream, forward, index, states, weights)
        layers.append({name: value.cpu() for name, value in statistics.items()})
    origin = Origin(
        model=checkpoint.source.public_name,
        fingerprint=checkpoint.source.fingerprint,
        calibration_tokens=calibration.tokens,
        calibration_records=calibration.records,
        layers=len(layers),
    )
    return Observations(origin, layers)


def _observe_layer(
    stream: Stream, forward: Pass, index: int, before: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, Tensors]:
    """The states after the layer, and its statistics."""
    checkpoint, layer = stream.checkpoint, stream.load_layer(index)
    tap = _Tap(Mlp.of(layer, layer.state_dict(), checkpoint.family))
    if checkpoint.has_experts(index):
        layer.set_submodule(checkpoint.family.experts, tap)
    else:
        layer.get_submodule(checkpoint.family.mlp_in[0]).register_forward_hook(tap.after_gate)
        layer.get_submodule(checkpoint.family.mlp_out).register_forward_pre_hook(tap.before_down)
    after = forward.run(layer, index, before)
    if not after.isfinite().all():
        raise InputError(f"{checkpoint.source.name} gives non-finite states at layer {index}; restore its weights.")
    statistics = tap.neuron_statistics()
    statistics["influence"] = 1 - torch.cosine_similarity(before.float(), after.float()).mean()
    if checkpoint.has_experts(index):
        order = torch.cat([batch.tokens for batch in forward.batches])
        statistics |= tap.expert_statistics(relative_weights(weights, before, after)[order])
    return after, statistics


class _Tap(nn.Module):
    """Counts what an MLP does. It hooks into a dense one, and stands in for a layer's experts.

    The stock experts module returns only the weighted sum, so this one computes the same sum from the real
    router's choices, and looks at each expert's part on the way.
    """

    def __init__(self, mlp: Mlp) -> None:
        super().__init__()
        self.mlp = mlp
        experts, _, width = mlp.down.shape
        self.energy, self.active = torch.zeros(2, experts, width, dtype=torch.float64, device=mlp.down.device)
        self.visits, self.largest = torch.zeros(2, experts, dtype=torch.float64, device=mlp.down.device)
        self.batches: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def after_gate(self, _: nn.Module, __: object, projected: torch.Tensor) -> None:
        self._count_active(0, projected.flatten(0, -2))

    def before_down(self, _: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        self.energy[0] += arguments[0].flatten(0, -2).float().square().sum(0)

    def forward(self, inputs: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(inputs)
        norms = torch.zeros_like(gates, dtype=torch.float32)
        for expert, (tokens, slots) in enumerate(Routing(experts, gates).by_expert(len(self.mlp.down))):
            if len(tokens):
                gate = gates[tokens, slots]
                projected = self.mlp.project(expert, inputs[tokens])
                values = self.mlp.activate(projected)
                output = values @ self.mlp.down[expert].T
                self._count_active(expert, projected[:, 0])
                self.energy[expert] += gate.float().square() @ values.float().square()
                self.largest[expert] = torch.maximum(self.largest[expert], output.max())
                norms[tokens, slots] = output.norm(dim=-1, dtype=torch.float32)
                total.index_add_(0, tokens, output.mul_(gate[:, None]))
        self.batches.append((experts, gates.float(), norms))
        return total

    def neuron_statistics(self) -> Tensors:
        visits = self.visits.clamp(min=1)[:, None]
        return {
            "neuron_importance": ((self.energy / visits).sqrt() * self.mlp.down.float().norm(dim=1)).float(),
            "neuron_activity": (self.active / visits).float(),
        }

    def expert_statistics(self, weights: torch.Tensor) -> Tensors:
        """`weights` has one entry for each token, in the order in which the tokens came."""
        experts, gates, norms = (torch.cat(parts) for parts in zip(*self.batches, strict=True))

        def total(values: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(self.visits).index_add_(0, experts.flatten(), values.flatten().double())

        visits = self.visits.clamp(min=1)
        return {
            "expert_frequency": self.visits.long(),
            "expert_saliency": total(gates * norms) / visits,
            "expert_saliency_sum": total(gates * norms),
            "expert_output_norm": total(norms) / visits,
            "expert_max_activation": self.largest,
            "expert_energy": total(weights[:, None] * (gates * norms).square()),
        }

    def _count_active(self, expert: int, projected: torch.Tensor) -> None:
        self.visits[expert] += len(projected)
        self.active[expert] += (projected > 0).sum(0, dtype=torch.int32)
