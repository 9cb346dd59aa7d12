"""Measures how much each matrix and each token matters to the predictions, by one backward pass over the calibration.

Rounding adds noise to a matrix in proportion to each row's variance. At a token with input x and output gradient g that
costs |x|^2 sum_r g_r^2 var_r / 2 of KL for each unit of relative error, and error feedback then takes a share back.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from trimtab.data.calibration import Calibration
from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.metadata import embedding_scale
from trimtab.formats.gguf.convert.tensors import ALL, Converter, Index
from trimtab.formats.gguf.names import PER_LAYER_EMBEDDING
from trimtab.formats.gguf.types import EMBEDDING, HEAD
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.gradients import ForwardStates, head_gradient
from trimtab.layerwise.hessian import Hessian
from trimtab.layerwise.journal import Journal, LayerLoop
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import LayerwiseModel, Pass
from trimtab.layerwise.outer import load_final_norm
from trimtab.layerwise.token_weights import calibration_pass
from trimtab.quantize.gptq import upper_factor

SAMPLE_TOKENS = 2048  # whose inputs show how much error feedback will take back


@dataclass(frozen=True)
class Sensitivity:
    by_name: dict[str, float]  # each matrix's KL, in nats, for each unit of squared error over variance
    outer_hessians: dict[str, torch.Tensor]  # of the embedding and the head, [hidden, hidden], damped
    _loop: LayerLoop

    def gradient_energies(self, index: int) -> list[list[torch.Tensor]]:
        """Return |g|^2 before and after a layer, each as the chunks of [tokens, 1]."""
        return self._loop.result(index)[1:]


def measure_sensitivity(
    layerwise: LayerwiseModel, calibration: Calibration, export: Conversion, journal: Journal
) -> Sensitivity:
    checkpoint = layerwise.checkpoint
    forward = calibration_pass(layerwise, calibration)[0]
    states = ForwardStates(forward, journal, "states")
    layers = range(len(checkpoint.layers))
    if not states.final.total(lambda chunk: chunk.float().sum()).isfinite():
        raise InputError(f"{checkpoint.source.name} gives states that are not finite; restore it.")

    # The head's rows share one Hessian, in which a token counts by the variance of its prediction.
    head, embedding = (Hessian(checkpoint.config.hidden_size, layerwise.device) for _ in range(2))
    norm = load_final_norm(checkpoint, layerwise.device, layerwise.state_shape)
    logit_scale = getattr(checkpoint.config, "logits_scaling", 1)
    gradient = head_gradient(
        forward, states.final, lambda block, p: head.add(norm(block) / logit_scale, (1 - _energy(p)).clamp(min=0))
    )

    loop = journal.loop("sensitivities", layers[::-1], "Measuring sensitivity, backward")
    gradient = loop.carried("gradient", gradient) or gradient
    for index in loop:
        meter = _Meter(layerwise.load(index), export.converter)
        after = _energies(forward, gradient)
        gradient = meter.backward(forward, states.entering(index), gradient)
        loop.finish([meter.costs(calibration.tokens), _energies(forward, gradient), after], gradient=gradient)

    # An error in an embedding's row goes straight into the stream, so its Hessian is the stream's Fisher information.
    scale = embedding_scale(checkpoint)
    embedded = states.entering(0)
    hidden = checkpoint.config.hidden_size
    for chunk in gradient:
        embedding.add(chunk[:, :hidden] * scale, torch.ones_like(_energy(chunk)))
    hessians = {EMBEDDING: embedding.all_reduce().damped(), HEAD: head.all_reduce().damped()}
    if export.tied:
        hessians = {EMBEDDING: hessians[EMBEDDING] + hessians[HEAD]}
    tokens = embedded.total(lambda chunk: torch.tensor(len(chunk), device=chunk.device))
    variance = embedded.total(lambda chunk: _energy(chunk).sum()) / (tokens * hidden * scale**2)
    costs = {name: float(variance * _left_by_feedback(hessian)) for name, hessian in hessians.items()}
    for name, cost in (pair for index in layers for pair in loop.result(index)[0].items()):
        costs[name] = costs.get(name, 0) + cost
    scored = sum(sum(row.scored) for row in calibration.rows)
    return Sensitivity(ranks.broadcast({name: cost / (2 * scored) for name, cost in costs.items()}), hessians, loop)


class _Meter:
    """Sums, over one layer's backward pass, what noise in each of its matrices would cost."""

    def __init__(self, layer: LoadedLayer, converter: Converter) -> None:
        self._layer = layer
        self._stock = converter.stock_matrices(layer.index, layer.layer)
        self._ups, self._down = converter.mlp_matrices(layer.index, layer.layer) if layer.layer.mlps else ({}, "")
        # Of the matrices that read the same inputs, the first keeps their moments for all.
        readers = [piece.name for path in layer.layer.readers for piece in self._stock.get(path, ())]
        self._reads_as = {name: names[0] for names in (readers, list(self._ups)) for name in names}
        widths = {piece.name: piece.weight.shape[1] for pieces in self._stock.values() for piece in pieces}
        for mlp in layer.layer.mlps[:1]:
            widths |= dict.fromkeys(self._ups, mlp.down.shape[0]) | {self._down: mlp.width}
        self._sums = {name: torch.zeros((), device=layer.device) for name in widths}
        firsts = (name for name in widths if self._reads_as.get(name, name) == name)
        self._inputs = {name: Hessian(widths[name], layer.device) for name in firsts}
        self._sampled = 0

    def backward(self, forward: Pass, states: ChunkedTensor, gradient: ChunkedTensor) -> ChunkedTensor:
        visits = forward.layerwise.checkpoint.active_experts if self._layer.layer.experts else 1

        def watch(path: str, module: nn.Linear, arguments: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
            for piece in self._stock[path]:
                self._watch(piece.name, module.weight, arguments[0].flatten(0, -2), outputs, piece.rows)

        def count(module: nn.Module, arguments: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
            self._sampled += outputs.shape[:2].numel() * visits

        with ExitStack() as hooks:
            hooks.enter_context(self._layer.module.register_forward_hook(count))
            for path in self._stock:
                hooks.enter_context(self._layer.module.get_submodule(path).register_forward_hook(partial(watch, path)))
            return forward.backward(self._layer, states, gradient, self._mix)

    def costs(self, tokens: int) -> dict[str, float]:
        """Return the sums by GGUF's names, less the share that error feedback on so many tokens will take back."""
        hessians = ((name, moments.all_reduce().damped(tokens)) for name, moments in self._inputs.items())
        shares = {name: _left_by_feedback(hessian) / hessian.trace() for name, hessian in hessians}
        sums = {name: float(ranks.all_reduce(total)) for name, total in self._sums.items()}
        costs = {name: total * float(shares[self._reads_as.get(name, name)]) for name, total in sums.items()}
        # Gemma 4's embedding for this layer multiplies the inputs of `proj`, so noise costs as much in either.
        projection = sums.get(f"blk.{self._layer.index}.proj.weight")
        return costs if projection is None else costs | {PER_LAYER_EMBEDDING: projection}

    def _mix(self, inputs: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        outputs = torch.zeros_like(inputs)
        for number in experts.unique().tolist():
            tokens, slots = torch.where(experts == number)
            expert = self._layer.decoded(self._layer.layer.mlps[number])
            rows = inputs[tokens]
            projected = expert.project(rows)
            values = expert.activate(projected)
            written = expert.write(values)
            for name, own in self._ups.items():
                self._watch(name, expert.up, rows, projected, own)
            self._watch(self._down, expert.down, values, written)
            outputs.index_add_(0, tokens, (written * gates[tokens, slots, None]).to(outputs.dtype))
        return outputs

    def _watch(
        self, name: str, weight: torch.Tensor, inputs: torch.Tensor, outputs: torch.Tensor, rows: Index = ALL
    ) -> None:
        """Count some `rows` of a matrix that made `outputs` from `inputs`, [tokens, in], once their gradient comes."""
        energy = _energy(inputs.detach())
        variances = _energy(weight[rows]) / weight.shape[1]
        if name in self._inputs and self._sampled < SAMPLE_TOKENS:
            self._inputs[name].add(inputs.detach(), 1 / (energy + 1e-20))

        def add(gradient: torch.Tensor) -> None:
            self._sums[name] += (gradient.flatten(0, -2)[:, rows].float().square() @ variances * energy).sum()

        outputs.register_hook(add)


def _energies(forward: Pass, gradient: ChunkedTensor) -> list[torch.Tensor]:
    """Return |g|^2 for each token, as one row has it. A shared prefix's gradient is a sum over its rows."""
    return [_energy(values) / chunk.repeats[:, None] for chunk, values in zip(forward.chunks, gradient, strict=True)]


def _energy(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32).square_()


def _left_by_feedback(hessian: torch.Tensor) -> torch.Tensor:
    """Return the loss that errors of unit variance leave after error feedback, with the largest inputs first."""
    order = hessian.diagonal().argsort(descending=True)
    return upper_factor(hessian[order][:, order]).diagonal().square().sum()
