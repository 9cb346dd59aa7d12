"""Collects the Hessians of GPTQ (Frantar et al., 2022): for a matrix whose inputs are the rows of X, H = X^T X."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from trimtab.data.rows import Row, count_tokens
from trimtab.errors import InputError
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import linear
from trimtab.layerwise.layer import Running
from trimtab.layerwise.model import Halfway, LayerwiseModel

LEAST_DAMPING, DAMPING_PER_DIMENSION = 0.01, 0.3
PRIOR_TOKENS = 256  # the weight that all of the layer's tokens have beside an expert's own
SAME_INPUTS = {"q_proj": ("attn_q", "attn_k", "attn_v"), "o_proj": ("attn_output",)}  # a module, and GGUF's matrices


@dataclass(frozen=True)
class Hessian:
    """A Hessian, damped and factorized as GPTQ uses it."""

    importance: torch.Tensor  # [in], the cost of a squared error in each column once it has been compensated
    perm: torch.Tensor  # [in], the columns in activation order: the largest inputs first
    cholesky: torch.Tensor  # [in, in] in that order, the upper factor of H's inverse with its diagonal scaled to 1

    @classmethod
    def of(cls, gram: torch.Tensor, tokens: float) -> "Hessian":
        """Factorize X^T X. Correlations from few tokens are mostly noise, so damping grows with `in / tokens`."""
        energy = gram.diagonal() + 1e-4 * gram.diagonal().mean() + 1e-30
        perm, size = energy.argsort(descending=True, stable=True), energy.sqrt()
        correlation = (gram / size / size[:, None])[perm.flip(0)][:, perm.flip(0)]
        damping = LEAST_DAMPING + DAMPING_PER_DIMENSION * len(gram) / max(tokens, 1e-3)
        # The inverse of the reversed matrix's factor, reversed, is the inverse's upper factor.
        lower = torch.linalg.cholesky(correlation.fill_diagonal_(1 + damping))
        identity = torch.eye(len(lower), device=lower.device)
        upper = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1) / size[perm]
        importance = torch.empty_like(energy).index_put_((perm,), upper.diagonal() ** -2)
        return cls(importance / importance.mean(), perm, upper / upper.diagonal()[:, None])

    def scaled(self, factors: torch.Tensor) -> "Hessian":
        """Return the Hessian of the same inputs multiplied by `factors`, [in]."""
        ordered = factors[self.perm]
        return Hessian(self.importance * factors**2, self.perm, self.cholesky * ordered[:, None] / ordered)


@contextmanager
def collect_grams(
    modules: Mapping[str, nn.Module], masks: Sequence[torch.Tensor], onednn: bool = False
) -> Iterator[dict[str, torch.Tensor]]:
    """Sum X^T X, [in, in], of each module's inputs over the batches that run inside this context.

    `masks` has one [rows, length] for each batch in turn, true at the tokens that count.
    """
    grams: dict[str, torch.Tensor] = {}

    def add(name: str, remaining: Iterator[torch.Tensor], _: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        grams[name] = _gram(arguments[0][next(remaining)], onednn).add_(grams.get(name, 0))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(add, name, iter(masks))))
        yield grams


class LayerHessians:
    """Runs a checkpoint over the calibration rows a layer at a time, and gives each matrix's Hessian."""

    def __init__(self, layerwise: LayerwiseModel, rows: Sequence[Row]) -> None:
        self._layerwise, self._pass, self._tokens = layerwise, layerwise.over(rows), count_tokens(rows)
        self._states = self._pass.embed()

    def run_layer(self, index: int) -> Iterator[dict[str, Hessian]]:
        """Yield, for each expert, its Hessians and attention's by GGUF's names. Exhaust it, and go in layer order."""
        layer = self._layerwise.load(index)
        modules = {name: layer.module.get_submodule(f"self_attn.{name}") for name in SAME_INPUTS}
        with collect_grams(modules, [batch.real for chunk in self._pass.chunks for batch in chunk.batches]) as grams:
            halfway = self._pass.attend(layer, self._states)
        attention: dict[str, Hessian] = {}
        for name, roles in SAME_INPUTS.items():
            attention |= dict.fromkeys(roles, self._factorize(grams.pop(name), self._tokens))
        prior = halfway.inputs.total(_gram) * (PRIOR_TOKENS / self._tokens)
        outputs = halfway.inputs.map(torch.zeros_like)
        for number in range(len(layer.layer.mlps)):
            up_gram, down_gram, tokens = _run_expert(layer, number, halfway, outputs)
            up = self._factorize(up_gram + prior, tokens + PRIOR_TOKENS)
            yield attention | {"ffn_gate": up, "ffn_up": up, "ffn_down": self._factorize(down_gram, tokens)}
        self._states = self._pass.join(layer, self._states, halfway.rest, outputs)

    def _factorize(self, gram: torch.Tensor, tokens: float) -> Hessian:
        if not gram.isfinite().all():
            raise InputError(f"{self._layerwise.checkpoint.source.name} gives states that are not finite; restore it.")
        return Hessian.of(gram, tokens)


def _run_expert(
    layer: Running, number: int, halfway: Halfway, outputs: ChunkedTensor
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Add an expert's part to `outputs`. Return X^T X of its inputs and of its neurons, and its effective token count.

    A token is weighted by its gate, because its output is.
    """
    expert = layer.decoded(layer.layer.mlps[number])
    up_gram, down_gram = (torch.zeros(size, size, device=layer.device) for size in expert.mlp.down.shape)
    mass = squares = 1e-12
    for visit in halfway.routing.visits(number):
        rows = halfway.inputs.rows(visit.chunk, visit.tokens)
        values = expert.values(rows)
        outputs.add_rows(visit.chunk, visit.tokens, expert.write(values) * visit.gates)
        up_gram += _gram(rows * visit.gates)
        down_gram += _gram(values * visit.gates)
        mass, squares = mass + float((visit.gates**2).sum()), squares + float((visit.gates**4).sum())
    return up_gram * (mass / squares), down_gram, mass**2 / squares


def _gram(rows: torch.Tensor, onednn: bool = False) -> torch.Tensor:
    """Return X^T X in float32. oneDNN is quicker on some CPUs, and its sums differ in their last bits."""
    columns = rows.float().T
    return linear(columns := columns.contiguous(), columns) if onednn else columns @ columns.T
