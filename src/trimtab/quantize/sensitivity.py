"""Measures, during a backward pass, how much noise in each matrix would cost.

Quantization adds noise to a matrix in proportion to each row's variance. At a token with input x and output gradient g
that costs |x|^2 sum_r g_r^2 var_r / 2 of KL for each unit of relative error, and error feedback takes a share back.
Later layers are then refitted to undo the drift, which takes back another share: the more, the more of them there are.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn

from trimtab.formats.gguf.convert.metadata import embedding_scale
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import ALL, Converter, Index, beside
from trimtab.formats.gguf.names import PER_LAYER_EMBEDDING
from trimtab.formats.gguf.types import EMBEDDING, HEAD
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.transfers import download
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.experts import TileActivations
from trimtab.layerwise.hessian import Hessian
from trimtab.layerwise.layer import LoadedLayer, input_groups
from trimtab.layerwise.model import LayerwiseModel, Pass
from trimtab.layerwise.outer import load_final_norm
from trimtab.quantize.gptq import upper_factor
from trimtab.quantize.output_side import STAGES, OutputHessian

SAMPLE_TOKENS = 2048  # whose inputs show how much error feedback will take back
# How much of an error's loss outlasts the later layers' refits. `benchmarks/shares.py` measures it.
LEAST_LASTING = 0.3
FADING_LAYERS = 7  # over which the rest falls by a factor of e


@dataclass(frozen=True)
class Sensitivity:
    by_name: dict[str, float]  # each matrix's KL, in nats, for each unit of squared error over variance
    table_hessians: dict[str, torch.Tensor]  # of the embedding and the head, [hidden, hidden], damped
    gradient_energies: list[list[torch.Tensor]]  # |g|^2 before each layer and after the last, as chunks of [tokens, 1]
    read_output_hessians: Callable[[int], dict[str, torch.Tensor]]  # one layer's, by what follows `blk.N.` in a name


class MatrixMeter:
    """Sums, over one layer's backward pass, what noise in each of its matrices would cost."""

    def __init__(
        self, layer: LoadedLayer, converter: Converter, experts_per_token: int, measures_outputs: bool
    ) -> None:
        self._layer = layer
        self._experts_per_token = experts_per_token if layer.layer.experts else 1
        self._modules = converter.matrices_beside_mlp(layer.index, layer.layer)
        widths = {piece.name: piece.weight.shape[1] for pieces in self._modules.values() for piece in pieces}
        self._ups: dict[str, slice] = {}
        if layer.layer.mlps:
            self._ups, self._down = converter.mlp_matrices(layer.index, layer.layer)
            hidden, width = layer.layer.mlps[0].down.shape
            widths |= dict.fromkeys(self._ups, hidden) | {self._down: width}

        # Of the matrices that read the same inputs, the first keeps the Hessian for all.
        readers = [piece.name for path in layer.layer.readers for piece in self._modules.get(path, ())]
        self._reads_as = {name: name for name in widths}
        for names in filter(None, (readers, list(self._ups))):  # a layer may lack attention or an MLP
            self._reads_as |= dict.fromkeys(names, names[0])
        self._hessians = {name: Hessian(widths[name], layer.device) for name in dict.fromkeys(self._reads_as.values())}
        self._sums = {name: torch.zeros((), device=layer.device) for name in widths}
        self._sampled = 0
        rows_by_name = self._rows_by_name() if measures_outputs else {}
        self._outputs = {
            name: OutputHessian(rows, layer.device) for name, rows in rows_by_name.items() if rows % STAGES == 0
        }

    def _rows_by_name(self) -> dict[str, int]:
        """Return the matrices whose rows can pass errors on. Experts share down's outputs, but not gate's and up's."""
        layer = self._layer.layer
        pieces = (piece for pieces in self._modules.values() for piece in pieces if piece.keeps_inputs)
        rows = {piece.name: math.prod(piece.shape[:-1]) for piece in pieces}
        if layer.mlps:
            rows[self._down] = layer.mlps[0].down.shape[0]
        if layer.mlps and not layer.experts:
            stacked = range(sum(up.shape[0] for up in layer.mlps[0].ups))
            rows |= {name: len(stacked[own]) for name, own in self._ups.items()}
        return rows

    @cached_property
    def output_hessians(self) -> dict[str, torch.Tensor]:
        return {name: hessian.damped() for name, hessian in self._outputs.items()}

    @contextmanager
    def watching_modules(self) -> Iterator[None]:
        """Watch the matrices that transformers' module runs. `watch_experts` takes the rest."""

        def watch(path: str, module: nn.Linear, arguments: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
            inputs = arguments[0].flatten(0, -2)
            groups = input_groups(module)
            by_token = inputs if groups == 1 else inputs.unflatten(0, (-1, groups)).flatten(1) / groups**0.5
            for piece in self._modules[path]:
                self._sample(piece.name, inputs)
                self._watch(piece.name, module.weight, by_token, outputs, piece.rows)

        def count(module: nn.Module, arguments: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
            self._sampled += outputs.shape[:2].numel() * self._experts_per_token

        module = self._layer.module
        with ExitStack() as hooks:
            hooks.enter_context(module.register_forward_hook(count))
            for path in self._modules:
                hooks.enter_context(module.get_submodule(path).register_forward_hook(partial(watch, path)))
            yield

    def watch_experts(self, activations: TileActivations) -> None:
        _, experts, gates, inputs, projected, neurons, outputs = activations
        is_routed = (gates != 0).flatten(0, 1)
        for name, rows in self._ups.items():
            self._sample(name, inputs.flatten(0, 1), is_routed)
            self._watch(name, experts.up, inputs, projected, rows)
        self._sample(self._down, neurons.flatten(0, 1), is_routed)
        self._watch(self._down, experts.down, neurons, outputs)

    def costs(self, tokens: int, lasting: float) -> dict[str, float]:
        """Return the `lasting` share of the sums, by GGUF's names, less what feedback on so many tokens takes back."""
        shares = {}
        for name, hessian in self._hessians.items():
            damped = hessian.all_reduce().damped(tokens)
            shares[name] = _left_by_feedback(damped[None]) / damped.trace()
        sums = {name: ranks.all_reduce(total) for name, total in self._sums.items()}
        costs = {name: total.double() * shares[self._reads_as[name]] * lasting for name, total in sums.items()}
        for name, bands in self.output_hessians.items():
            costs[name] *= _left_by_feedback(bands) / bands.diagonal(dim1=1, dim2=2).sum()
        # Gemma 4's embedding for this layer multiplies the inputs of `proj`, so noise costs as much in either.
        projection = f"blk.{self._layer.index}.proj.weight"
        if projection in sums:
            costs[PER_LAYER_EMBEDDING] = sums[projection] * lasting
        return _floats(costs)

    def _sample(self, name: str, inputs: torch.Tensor, counts: torch.Tensor | int = 1) -> None:
        if name in self._hessians and self._sampled < SAMPLE_TOKENS:
            self._hessians[name].add(inputs.detach(), counts / (_energy(inputs.detach()) + 1e-20))

    def _watch(
        self, name: str, weight: torch.Tensor, inputs: torch.Tensor, outputs: torch.Tensor, rows: Index = ALL
    ) -> None:
        """Count some `rows` of a matrix or a stack that made `outputs` from `inputs`, once their gradient comes."""
        rows = beside(rows, weight)
        energy = _energy(inputs.detach())
        outputs_of_token = weight.shape[-2]
        variances = _energy(weight[..., rows, :]) / weight.shape[-1]

        def add(gradient: torch.Tensor) -> None:
            by_token = gradient.reshape(*energy.shape[:-1], outputs_of_token)[..., rows]
            if name in self._outputs:
                self._outputs[name].add(by_token.flatten(0, -2), energy.flatten(0, -2))
            self._sums[name] += (by_token.float().square() @ variances * energy).sum()

        outputs.register_hook(add)


class TableMeter:
    """Does the same for the embedding and the head, at the two ends of the backward pass."""

    def __init__(self, layerwise: LayerwiseModel, conversion: TensorMap) -> None:
        checkpoint = layerwise.checkpoint
        self._tied = conversion.tied
        self._lasting = lasting_share(checkpoint, layers_after=len(checkpoint.layers))
        self._device = layerwise.device
        self._hidden = checkpoint.config.hidden_size
        self._streams = layerwise.streams
        self._embedding_scale = embedding_scale(checkpoint)
        self._logit_scale = getattr(checkpoint.config, "logits_scaling", 1)
        self._final_norm = load_final_norm(checkpoint, layerwise.device, layerwise.state_shape)
        self._head = Hessian(self._hidden, self._device)

    def watch_head(self, states: torch.Tensor, probabilities: torch.Tensor) -> None:
        """The head's rows share one Hessian, in which a token counts by the variance of its prediction."""
        variances = (1 - _energy(probabilities)).clamp(min=0)
        self._head.add(self._final_norm(states) / self._logit_scale, variances)

    def head_hessian(self) -> torch.Tensor:
        return self._head.all_reduce().damped()

    def hessians(self, embedding_gradient: ChunkedTensor, head: torch.Tensor) -> dict[str, torch.Tensor]:
        """An embedding's error goes straight into the stream, so its Hessian is the stream's Fisher information."""
        fisher = Hessian(self._hidden, self._device)
        for chunk in embedding_gradient:
            gradient = chunk[:, : self._streams * self._hidden].unflatten(1, (self._streams, -1)).sum(1)
            fisher.add(gradient * self._embedding_scale, torch.ones_like(_energy(chunk)))
        embedding = fisher.all_reduce().damped() * self._lasting
        return {EMBEDDING: embedding + head} if self._tied else {EMBEDDING: embedding, HEAD: head}

    def costs(self, hessians: dict[str, torch.Tensor], embedded: ChunkedTensor) -> dict[str, float]:
        tokens = embedded.total(lambda chunk: torch.full((), len(chunk), device=chunk.device))
        energy = embedded.total(lambda chunk: _energy(chunk).sum())
        variance = energy / (tokens * self._streams * self._hidden * self._embedding_scale**2)
        return _floats({name: variance * _left_by_feedback(hessian[None]) for name, hessian in hessians.items()})


def lasting_share(checkpoint: Checkpoint, layers_after: int) -> float:
    """Return how much of an error's loss is left once the layers after it are refitted."""
    if not checkpoint.family.adds_mlp:  # behind a norm of its own, an MLP cannot close the gap
        return 1
    return LEAST_LASTING + (1 - LEAST_LASTING) * math.exp(-layers_after / FADING_LAYERS)


def gradient_energy(forward: Pass, gradient: ChunkedTensor) -> list[torch.Tensor]:
    """Return |g|^2 for each token, as one sequence has it. A shared prefix's gradient is a sum over its sequences."""
    return [_energy(values) / chunk.repeats[:, None] for chunk, values in zip(forward.chunks, gradient, strict=True)]


def _floats(by_name: dict[str, torch.Tensor]) -> dict[str, float]:
    return dict(zip(by_name, map(float, download(*by_name.values())), strict=True))


def _energy(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32).square_()


def _left_by_feedback(hessians: torch.Tensor) -> torch.Tensor:
    """Return the loss, over a stack, that errors of unit variance leave after error feedback with the largest first."""
    order = hessians.diagonal(dim1=1, dim2=2).argsort(descending=True)
    return upper_factor(hessians, order).diagonal(dim1=1, dim2=2).square().sum()
