"""Writes a checkpoint with some of transformers' model's parameters in place of its own. All else keeps its bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import path_of
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.weight import Weight
from trimtab.formats.safetensors.writer import Shards, write_companions


def write_merged(
    checkpoint: Checkpoint, trained: Mapping[str, torch.Tensor], tokens: Sequence[int], folder: Path
) -> None:
    """`trained` has parameters of the layers, and the rows of `tokens` in the token tables, by transformers' names."""
    source = checkpoint.source
    layers = path_of(checkpoint.skeleton, checkpoint.layers)
    shards = Shards(folder, len(checkpoint.layers) + 1, source.weight_bytes)
    rest = {name: Stored.at(header) for name, header in source.headers.items()}
    for index in range(len(checkpoint.layers)):
        own = {name.removeprefix(f"{layers}.{index}."): values for name, values in trained.items()}
        tensors = _merged(checkpoint.layer(index), own).tensors(f"{checkpoint.layer_prefix}.{index}")
        shards.write(index, tensors)
        rest = {name: weight for name, weight in rest.items() if name not in tensors}
    for name in checkpoint.token_parameters.keys() & trained.keys() if tokens else ():
        table = checkpoint.outer_weight(name)
        values = table.decode()
        values[list(tokens)] = trained[name].to(values.dtype)
        rest |= {table.stem + ending: part for ending, part in table.with_values(values).parts.items()}
    shards.write(len(checkpoint.layers), rest)
    shards.finish()
    write_companions(source, {"config.json": source.config}, folder)


def _merged(layer: Layer, trained: Mapping[str, torch.Tensor]) -> Layer:
    def filled(weight: Weight, values: torch.Tensor) -> Weight:
        return weight.with_values(values.T if weight.transposed else values)

    layer = layer.with_weights(
        *(filled(weight, trained[name]) for name, weight in layer.weights.items() if name in trained)
    )
    if not layer.experts:
        return layer
    path = layer.family.in_mlp("experts")
    experts = []
    ups = trained[f"{path}.{'gate_up_proj' if layer.experts[0].gated else 'up_proj'}"]
    downs = trained[f"{path}.down_proj"]
    for expert, *matrices in zip(layer.experts, ups, downs, strict=True):
        up, down = (weight.T if layer.family.transposed else weight for weight in matrices)
        parts = tuple(map(Weight.with_values, expert.ups, up.chunk(len(expert.ups))))
        experts.append(replace(expert, ups=parts, down=expert.down.with_values(down)))
    return layer.with_mlps(experts)
