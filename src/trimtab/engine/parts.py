"""A model's parts, with places in a file for weights. Each mirrors the structure of its name in core/api.h."""

from typing import Literal, NamedTuple

from trimtab.formats.gguf.header import Tensor
from trimtab.formats.gguf.types import BlockSize

Layout = Literal["usual", "expanded", "compact"]  # core/interleaved.h describes the last two


class Kernel(NamedTuple):
    type: str
    layout: Layout = "usual"


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    block: BlockSize  # the type that it runs in
    bias: Tensor | None = None
    layout: Layout = "usual"

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.block.type, self.layout)


Fused = tuple[Linear, ...]  # they read the same inputs, and run as one `Matrix`


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    window: int
    rope: int
    source: int
    scale: float
    gated: bool
    norms_values: bool
    keys_are_values: bool = False
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    sinks: Tensor | None = None


class Recurrence(NamedTuple):
    channels: int
    taps: int
    heads: int = 0
    key_heads: int = 0
    head_size: int = 0
    grouped: bool = False
    conv: Tensor | None = None
    decay_rates: Tensor | None = None
    step_biases: Tensor | None = None
    norm: Tensor | None = None


class Expert(NamedTuple):
    gate_up: Fused
    down: Fused


class MlpTensors(NamedTuple):
    experts: list[Expert]
    neurons: int
    norm: Tensor | None
    active: int = 1
    post_norm: Tensor | None = None
    router: Fused = ()
    router_norm: Tensor | None = None
    selection_bias: Tensor | None = None
    expert_scales: Tensor | None = None
    gate: Tensor | None = None
    sigmoid: bool = False
    renormalizes: bool = False
    router_scale: float = 1
    scale: float = 1


class PerLayerEmbedding(NamedTuple):
    size: int
    table: Fused
    projection: Fused
    norm: Tensor


class PerLayerInput(NamedTuple):
    gate: Fused
    out: Fused
    norm: Tensor


class LayerTensors(NamedTuple):
    mixer: int
    qkv: Fused
    out: Fused
    attention: Attention | None
    recurrence: Recurrence | None
    mlp: MlpTensors
    shared: MlpTensors | None
    input: PerLayerInput | None
    attention_norm: Tensor | None
    post_attention_norm: Tensor | None
    post_mlp_norm: Tensor | None
    output_scale: Tensor | None

    def matrices(self, active_only: bool) -> list[Fused]:
        """Return its matrices, with all the experts or only as many as a token takes."""
        found = [self.qkv, self.out, *((self.input.gate, self.input.out) if self.input else ())]
        for mlp in filter(None, (self.mlp, self.shared)):
            experts = mlp.experts[: mlp.active] if active_only else mlp.experts
            found += [mlp.router, *(matrix for expert in experts for matrix in expert)]
        return found
