"""Takes experts and neurons out of one layer, or pads its experts. What stays keeps its order and its bytes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import BaseModel

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.weight import Weight

TABLE_ROWS = 8192  # of a hash table, remapped at a time


class KeptLayer(BaseModel):
    """What one layer kept. Indices are the original's, and None means that all were kept."""

    layer: int
    experts: list[int] | None = None
    neurons: list[list[int]] | None = None  # one list for each kept expert, or one for a dense MLP
    shared_neurons: list[int] | None = None
    # Relative distances from the original's residual stream on the validation rows, where repair was tried.
    error_before: float | None = None
    error_after: float | None = None

    def with_all_neurons(self) -> "KeptLayer":
        """Return the selection that a refit starts from, when it is to choose the neurons itself."""
        return self.model_copy(update={"neurons": None})


def prune_layer(layer: Layer, kept: KeptLayer) -> Layer:
    if kept.experts is not None:
        layer = _with_experts(layer, kept.experts)
    if kept.neurons is not None:
        layer = layer.with_mlps([mlp.with_neurons(row) for mlp, row in zip(layer.mlps, kept.neurons, strict=True)])
    if kept.shared_neurons is not None:
        layer = layer.with_weights(*layer.shared[0].with_neurons(kept.shared_neurons).weights)
    return layer


def padded_order(count: int, padding: int, groups: int) -> list[int]:
    """Return which of `count` experts stands in each place. Padding repeats a group's first expert at its end."""
    size = count // groups
    order: list[int] = []
    for start in range(0, count, size):
        order += range(start, start + size)
        order += [start] * (padding // groups)
    return order


def pad(layer: Layer, padding: int, groups: int) -> Layer:
    """Add experts that no hash table names, and whose selection bias is too low ever to win."""
    if not padding or not layer.experts:
        return layer
    order = padded_order(len(layer.experts), padding, groups)
    layer = _with_experts(layer, order)
    extra = torch.tensor([order.index(number) != place for place, number in enumerate(order)])
    biases = [weight for weight in layer.router_companions if "bias" in weight.stem]
    return layer.with_weights(
        *(bias.with_values(bias.decode().masked_fill(extra, torch.finfo(bias.codes.dtype).min / 2)) for bias in biases)
    )


def _with_experts(layer: Layer, order: Sequence[int]) -> Layer:
    indices = torch.tensor(order)
    changed = [layer.router.take(indices, 0)]
    changed += [weight.take(indices, len(weight.shape) - 1) for weight in layer.router_companions]
    if layer.hash_table:
        changed.append(_remapped(layer.hash_table, layer.router, order))
    return replace(layer.with_weights(*changed), experts=[layer.experts[number] for number in order])


def _remapped(table: Weight, router: Weight, order: Sequence[int]) -> Weight:
    """Replace each removed expert by the kept one with the most similar router row that its token lacks."""
    rows = torch.nn.functional.normalize(router.decode(torch.float32), dim=1)
    similarity = rows @ rows[list(order)].T
    places = torch.tensor([order.index(number) if number in order else -1 for number in range(len(rows))])
    parts = []
    for old in table.decode(torch.long).split(TABLE_ROWS):
        new = places[old]
        for slot in range(old.shape[1]):
            gone = new[:, slot] < 0
            taken = (new[gone, :, None] == torch.arange(len(order))).any(1)
            new[gone, slot] = similarity[old[gone, slot]].masked_fill(taken, -torch.inf).argmax(1)
        parts.append(new)
    return table.with_values(torch.cat(parts))
