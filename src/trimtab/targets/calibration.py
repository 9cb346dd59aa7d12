"""What each matrix reads when the checkpoint runs on the user's rows, a layer at a time."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch

from trimtab.corpus.rows import Row, count_tokens
from trimtab.errors import InputError
from trimtab.stream.layer import Running
from trimtab.stream.model import Halfway, Stream, mix
from trimtab.targets.rounding import Inputs

Lookup = Callable[[str, int], Inputs]  # from a matrix's role in its layer, and its expert's number
PRIOR_TOKENS = 256  # the weight that all of the layer's tokens have beside an expert's own


class Calibrator:
    def __init__(self, stream: Stream, rows: Sequence[Row]) -> None:
        self._stream, self._pass, self._tokens = stream, stream.over(rows), count_tokens(rows)
        self._states = self._pass.embed()

    def run_layer(self, index: int) -> Lookup:
        """Layers must come in order. The lookup keeps one expert's inputs at a time."""
        layer = self._stream.load(index)
        halfway, moments = self._attend(layer)
        self._states = self._pass.join(layer, self._states, halfway.rest, mix(layer, halfway))
        everyone = halfway.inputs.total(_moment)
        attention = cache(lambda role: self._inputs(moments[role], self._tokens))

        @lru_cache(maxsize=1)
        def mlp(number: int) -> tuple[Inputs, Inputs]:
            """A token counts by its gate, because its output does."""
            expert = layer.decoded(layer.layer.mlps[number], torch.float32)
            reads, writes = torch.zeros_like(everyone), everyone.new_zeros(2 * [expert.mlp.width])
            mass, squares = 1e-12, 1e-12
            for visit in halfway.routing.visits(number):
                rows = halfway.inputs.rows(visit.chunk, visit.tokens)
                reads += _moment(rows * visit.gates)
                writes += _moment(expert.values(rows) * visit.gates)
                mass, squares = mass + float((visit.gates**2).sum()), squares + float((visit.gates**4).sum())
            tokens = mass**2 / squares  # as many equal ones would say as much
            reads = reads * (tokens / mass) + everyone * (PRIOR_TOKENS / self._tokens)
            return self._inputs(reads, tokens + PRIOR_TOKENS), self._inputs(writes, tokens)

        def lookup(role: str, expert: int) -> Inputs:
            if role.startswith("ffn_"):
                return mlp(expert)[role == "ffn_down"]
            return attention("o_proj" if role == "attn_output" else "q_proj")

        return lookup

    def _attend(self, layer: Running) -> tuple[Halfway, dict[str, torch.Tensor]]:
        moments: dict[str, torch.Tensor] = {}

        def watch(name: str) -> None:
            batches = (batch for chunk in self._pass.chunks for batch in chunk.batches)  # in the order that they run

            def add(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> None:
                moments[name] = _moment(next(batches).unpad(arguments[0])).add_(moments.get(name, 0))

            layer.module.get_submodule(f"self_attn.{name}").register_forward_pre_hook(add)

        watch("q_proj")
        watch("o_proj")
        return self._pass.attend(layer, self._states), moments

    def _inputs(self, moment: torch.Tensor, tokens: float) -> Inputs:
        if not moment.isfinite().all():
            raise InputError(f"{self._stream.checkpoint.source.name} gives states that are not finite; restore it.")
        return Inputs.of(moment, tokens)


def _moment(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().T @ rows.float()
