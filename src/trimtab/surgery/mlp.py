"""One view of every family's MLP, in which a dense MLP is a single expert that takes every token."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn

from trimtab.checkpoint.families import Family
from trimtab.checkpoint.layout import Tensors


@dataclass(frozen=True)
class Routing:
    experts: torch.Tensor  # [tokens, k]
    gates: torch.Tensor  # [tokens, k]

    def by_expert(self, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For each expert, its tokens in ascending order, and which of each token's k slots it fills."""
        for expert in range(count):
            tokens, slots = torch.where(self.experts == expert)
            yield tokens.contiguous(), slots


@dataclass(frozen=True)
class Mlp:
    up: torch.Tensor  # [experts, parts, width, hidden]; the parts are gate and up, or a single matrix
    up_bias: torch.Tensor | None  # [experts, parts, width]
    down: torch.Tensor  # [experts, hidden, width]
    router: torch.Tensor | None  # [experts, hidden]
    activation: Callable[[torch.Tensor], torch.Tensor]
    router_module: nn.Module | None  # transformers' own, which is run with `router` as its weight

    @classmethod
    def of(cls, layer: nn.Module, tensors: Tensors, family: Family) -> Self:
        """The MLP that `tensors` hold. Of `layer`, which may be a skeleton's, only the code is used."""
        if family.router and f"{family.router}.weight" in tensors:
            return cls(
                up=tensors[f"{family.experts}.gate_up_proj"].unflatten(1, (2, -1)),
                up_bias=None,
                down=tensors[f"{family.experts}.down_proj"],
                router=tensors[f"{family.router}.weight"],
                activation=layer.get_submodule(f"{family.experts}.{family.activation}"),
                router_module=layer.get_submodule(family.router),
            )
        biases = [tensors[name] for path in family.mlp_in if (name := f"{path}.bias") in tensors]
        return cls(
            up=torch.stack([upright(tensors[f"{path}.weight"], family) for path in family.mlp_in])[None],
            up_bias=torch.stack(biases)[None] if biases else None,
            down=upright(tensors[f"{family.mlp_out}.weight"], family)[None],
            router=None,
            activation=layer.get_submodule(f"{family.mlp}.{family.activation}"),
            router_module=None,
        )

    def tensors(self, family: Family) -> Tensors:
        """The inverse of `of`."""
        if self.router is not None:
            return {
                f"{family.experts}.gate_up_proj": self.up.flatten(1, 2),
                f"{family.experts}.down_proj": self.down,
                f"{family.router}.weight": self.router,
            }
        tensors = {f"{family.mlp_out}.weight": upright(self.down[0], family)}
        for part, path in enumerate(family.mlp_in):
            tensors[f"{path}.weight"] = upright(self.up[0, part], family).clone()
            if self.up_bias is not None:
                tensors[f"{path}.bias"] = self.up_bias[0, part].clone()
        return tensors

    def with_experts(self, kept: list[int]) -> Self:
        assert self.router is not None
        return replace(self, up=self.up[kept], down=self.down[kept], router=self.router[kept])

    def with_neurons(self, kept: torch.Tensor) -> Self:
        """`kept` is [experts, new width]."""
        return replace(
            self,
            up=self.up.take_along_dim(kept[:, None, :, None], 2),
            up_bias=None if self.up_bias is None else self.up_bias.take_along_dim(kept[:, None], 2),
            down=self.down.take_along_dim(kept[:, None], 2),
        )

    def float_on(self, device: torch.device) -> Self:
        weights = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **{name: value.to(device, torch.float32) for name, value in weights.items()})  # type: ignore[arg-type]

    def route(self, inputs: torch.Tensor) -> Routing:
        if self.router_module is None:
            ones = inputs.new_ones(len(inputs), 1)
            return Routing(torch.zeros_like(ones, dtype=torch.long), ones)
        _, gates, experts = torch.func.functional_call(self.router_module, {"weight": self.router}, (inputs,))
        return Routing(experts, gates)

    def project(self, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] to what the activation takes, [tokens, parts, width]."""
        projected = (inputs @ self.up[expert].flatten(0, 1).T).unflatten(1, self.up.shape[1:3])
        return projected if self.up_bias is None else projected + self.up_bias[expert]

    def activate(self, projected: torch.Tensor) -> torch.Tensor:
        """[tokens, parts, width] to the neurons' values, [tokens, width]."""
        first, *rest = projected.unbind(1)
        return self.activation(first) * rest[0] if rest else self.activation(first)


def upright(weight: torch.Tensor, family: Family) -> torch.Tensor:
    """A stored matrix as [outputs, inputs], or back again."""
    return weight.T if family.transposed else weight
