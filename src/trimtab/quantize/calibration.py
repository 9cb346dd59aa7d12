"""What each matrix reads when the checkpoint runs on the user's rows, a layer at a time."""

from collections.abc import Iterator, Sequence

import torch

from trimtab.data.rows import Row, count_tokens
from trimtab.errors import InputError
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.layer import Running
from trimtab.layerwise.model import Halfway, LayerwiseModel
from trimtab.quantize.gptq import Inputs

PRIOR_TOKENS = 256  # the weight that all of the layer's tokens have beside an expert's own
WATCHED = {"q_proj": ("attn_q", "attn_k", "attn_v"), "o_proj": ("attn_output",)}  # and the matrices that read the same


class Calibrator:
    def __init__(self, layerwise: LayerwiseModel, rows: Sequence[Row]) -> None:
        self._stream, self._pass, self._tokens = layerwise, layerwise.over(rows), count_tokens(rows)
        self._states = self._pass.embed()

    def run_layer(self, index: int) -> Iterator[dict[str, Inputs]]:
        """For each expert in turn, the inputs of its matrices and of attention's. Take all, and layers in order."""
        layer = self._stream.load(index)
        halfway, moments = self._attend(layer)
        attention: dict[str, Inputs] = {}
        for name, roles in WATCHED.items():
            attention |= dict.fromkeys(roles, self._inputs(moments.pop(name), self._tokens))
        prior = halfway.inputs.total(_moment) * (PRIOR_TOKENS / self._tokens)
        outputs = halfway.inputs.map(torch.zeros_like)
        for number in range(len(layer.layer.mlps)):
            reads, writes, tokens = _run_expert(layer, number, halfway, outputs)
            up = self._inputs(reads + prior, tokens + PRIOR_TOKENS)
            yield attention | {"ffn_gate": up, "ffn_up": up, "ffn_down": self._inputs(writes, tokens)}
        self._states = self._pass.join(layer, self._states, halfway.rest, outputs)

    def _attend(self, layer: Running) -> tuple[Halfway, dict[str, torch.Tensor]]:
        moments: dict[str, torch.Tensor] = {}

        def watch(name: str) -> None:
            batches = (batch for chunk in self._pass.chunks for batch in chunk.batches)  # in the order that they run

            def add(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> None:
                moments[name] = _moment(next(batches).unpad(arguments[0])).add_(moments.get(name, 0))

            layer.module.get_submodule(f"self_attn.{name}").register_forward_pre_hook(add)

        for name in WATCHED:
            watch(name)
        return self._pass.attend(layer, self._states), moments

    def _inputs(self, moment: torch.Tensor, tokens: float) -> Inputs:
        if not moment.isfinite().all():
            raise InputError(f"{self._stream.checkpoint.source.name} gives states that are not finite; restore it.")
        return Inputs.of(moment, tokens)


def _run_expert(
    layer: Running, number: int, halfway: Halfway, outputs: ChunkedTensor
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Adds to `outputs`, and returns the moments of its inputs and of its neurons, and how many tokens they are worth.

    A token counts by its gate, because its output does.
    """
    expert = layer.decoded(layer.layer.mlps[number])
    reads, writes = (torch.zeros(size, size, device=layer.device) for size in expert.mlp.down.shape)
    mass = squares = 1e-12
    for visit in halfway.routing.visits(number):
        rows = halfway.inputs.rows(visit.chunk, visit.tokens)
        values = expert.values(rows)
        outputs.add_rows(visit.chunk, visit.tokens, expert.write(values) * visit.gates)
        reads += _moment(rows * visit.gates)
        writes += _moment(values * visit.gates)
        mass, squares = mass + float((visit.gates**2).sum()), squares + float((visit.gates**4).sum())
    return reads * (mass / squares), writes, mass**2 / squares


def _moment(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().T @ rows.float()
