"""The stored weights of one MLP: a dense layer's, one routed expert's, or a shared expert's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from trimtab.formats.safetensors.weight import Weight


@dataclass(frozen=True)
class Mlp:
    ups: tuple[Weight, ...]  # gate and up; or one matrix that holds both, or that has no gate
    up_biases: tuple[Weight, ...]
    down: Weight
    down_bias: Weight | None
    interleaved: bool

    @classmethod
    def of(cls, weights: Mapping[str, Weight], ups: Sequence[str], down: str, interleaved: bool = False) -> Self:
        matrices = tuple(weights[f"{path}.weight"] for path in ups)
        bias_names = [f"{path}.bias" for path in ups]
        biases = tuple(weights[name] for name in bias_names if name in weights)
        return cls(matrices, biases, weights[f"{down}.weight"], weights.get(f"{down}.bias"), interleaved)

    @property
    def weights(self) -> list[Weight]:
        return [*self.by_neuron, *([self.down_bias] if self.down_bias else [])]

    @property
    def by_neuron(self) -> list[Weight]:
        return [*self.ups, *self.up_biases, self.down]

    @property
    def width(self) -> int:
        return self.down.shape[1]

    @property
    def gated(self) -> bool:
        return sum(up.shape[0] for up in self.ups) > self.width

    @property
    def gate_rows(self) -> slice:
        return slice(0, None, 2) if self.interleaved else slice(self.width)

    @property
    def up_rows(self) -> slice:
        return slice(1, None, 2) if self.interleaved else slice(self.width, None)

    @property
    def step(self) -> int:
        """Return the length of the aligned runs in which neurons must be taken to keep their bytes."""
        step = math.lcm(self.down.step(1), *(up.step(0) for up in self.ups))
        straddles = len(self.ups) == 1 and self.width % step  # one block holds the gate's end and the up's start
        return self.width if straddles else step

    def on(self, device: torch.device) -> Self:
        return replace(
            self,
            ups=tuple(up.on(device) for up in self.ups),
            up_biases=tuple(bias.on(device) for bias in self.up_biases),
            down=self.down.on(device),
            down_bias=self.down_bias.on(device) if self.down_bias else None,
        )

    def with_neurons(self, kept: Sequence[int]) -> Self:
        neurons = torch.tensor(kept)

        def rows(weight: Weight) -> Weight:
            parts = torch.arange(weight.shape[0] // self.width)
            indices = neurons[:, None] * 2 + parts if self.interleaved else parts[:, None] * self.width + neurons
            return weight.take(indices.flatten(), 0)

        ups = tuple(map(rows, self.ups))
        up_biases = tuple(map(rows, self.up_biases))
        return replace(self, ups=ups, up_biases=up_biases, down=self.down.take(neurons, 1))

    def with_up(self, values: torch.Tensor) -> Self:
        parts = zip(self.ups, values.chunk(len(self.ups)), strict=True)
        return replace(self, ups=tuple(up.with_values(part.clone()) for up, part in parts))
