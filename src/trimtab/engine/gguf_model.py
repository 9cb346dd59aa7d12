"""Maps a GGUF's tensors to the core's model. Every shape is checked here, and no tensor is left over."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from trimtab.engine.core import lib
from trimtab.engine.hparams import Hparams
from trimtab.engine.keys import MOST_OF_ANY
from trimtab.engine.parts import (
    Attention,
    Expert,
    Fused,
    LayerTensors,
    Layout,
    Linear,
    MlpTensors,
    PerLayerEmbedding,
    PerLayerInput,
    Recurrence,
)
from trimtab.engine.rope import FACTORS, LONG_FACTORS, SHORT_FACTORS
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, Tensor
from trimtab.formats.gguf.types import EMBEDDING, HEAD, NATIVE, block_of
from trimtab.models import architectures as names

WIDENED = NATIVE["Q8_0"]  # what a type with no kernel becomes


class GgufModel:
    def __init__(
        self, file: Gguf, native: Collection[str] = NATIVE, layouts: Mapping[str, Layout] | None = None
    ) -> None:
        """Matrices of the `native` types run from their own bits, and the others are widened."""
        self._native = native
        self._layouts = layouts or {}
        self._prefix = ""
        self.file = file
        self.hparams = Hparams(file)
        self._left = dict(file.tensors)
        hparams = self.hparams
        table = (hparams.vocabulary, hparams.hidden)
        pairs = len(hparams.ropes[0].frequencies)
        self.embedding: Fused = (self._matrix(self._take(EMBEDDING, *table)),)
        self.head: Fused = (self._matrix(self._take(HEAD, *table)),) if self._has(HEAD) else self.embedding
        self.final_norm = self._norm(hparams.traits.final_norm)
        self._factors = {name: self._optional(name, pairs) for name in (FACTORS, SHORT_FACTORS, LONG_FACTORS)}
        self.per_layer = self._per_layer_embedding() if hparams.per_layer_size else None
        self.layers = list(map(self._layer, range(hparams.depth)))
        drafts = tuple(f"blk.{hparams.depth + index}." for index in range(hparams.draft_layers))
        for name in (name for name in self._left if not name.startswith(drafts)):
            raise InputError(
                f"{file.path} has the tensor {name[:64]!r}, for which the engine has no place; run it in llama.cpp."
            )

    def in_layout(self, layout: Layout, names: Collection[str]) -> "GgufModel":
        """Return the model with these tensors in a layout, which their types must have."""
        layouts = {**self._layouts, **dict.fromkeys(names, layout)}
        return GgufModel(self.file, self._native, layouts) if names else self

    @property
    def types(self) -> set[str]:
        """The types that the embeddings and the matrices run in."""
        return {part.block.type for fused in (*self.tables(), *self.matrices()) for part in fused}

    def matrices(self, active_only: bool = False) -> list[Fused]:
        """Return what tokens are multiplied with: all the experts, or only as many as a token takes."""
        found = [self.head, *([self.per_layer.projection] if self.per_layer else [])]
        return found + [matrix for layer in self.layers for matrix in layer.matrices(active_only)]

    def tables(self) -> list[Fused]:
        """Return the matrices that are only looked up in."""
        found = [] if self.embedding is self.head else [self.embedding]
        return found + ([self.per_layer.table] if self.per_layer else [])

    def rope_divisors(self, context: int) -> Tensor | None:
        """Return what divides the global layers' frequencies, in an engine with this context."""
        is_long = context > self.hparams.short_context
        return self._factors[FACTORS] or self._factors[LONG_FACTORS if is_long else SHORT_FACTORS]

    def _per_layer_embedding(self) -> PerLayerEmbedding:
        hparams = self.hparams
        size = self.hparams.per_layer_size
        return PerLayerEmbedding(
            size,
            table=(self._matrix(self._take("per_layer_token_embd.weight", hparams.vocabulary, hparams.depth * size)),),
            projection=(self._linear("per_layer_model_proj", hparams.depth * size),),
            norm=self._norm("per_layer_proj_norm", size),
        )

    def _layer(self, index: int) -> LayerTensors:
        self._prefix = f"blk.{index}."
        hidden = self.hparams.hidden
        sizes = self.hparams.mixers[index]
        per_layer = self.hparams.per_layer_size
        attention = recurrence = layer_input = None
        if isinstance(sizes, Attention):
            mixer = lib.ATTENTION
            attention, qkv, out = self._attention(sizes, shares=sizes.source != index)
        elif sizes.heads:
            mixer = lib.DELTA_NET
            recurrence, qkv, out = self._delta_net(sizes)
        else:
            mixer = lib.SHORT_CONV
            recurrence, qkv, out = self._short_conv(sizes)
        mlp, shared = self._mlps(self.hparams.neurons[index])
        if per_layer:
            gate = self._linear("inp_gate", per_layer)
            back = self._linear("proj", hidden, per_layer)
            layer_input = PerLayerInput((gate,), (back,), self._norm("post_norm"))
        after_attention, after_mlp = (self._particular(name, hidden) for name in names.POST_NORMS)
        return LayerTensors(
            mixer,
            qkv,
            (out,),
            attention,
            recurrence,
            mlp,
            shared,
            layer_input,
            attention_norm=self._pre_norm("attn_norm"),
            post_attention_norm=after_attention,
            post_mlp_norm=after_mlp,
            output_scale=self._particular(names.OUTPUT_SCALE, 1),
        )

    def _attention(self, sizes: Attention, shares: bool) -> tuple[Attention, Fused, Linear]:
        queries = sizes.heads * sizes.head_size
        keys = sizes.kv_heads * sizes.head_size
        parts = {"attn_q": queries * (1 + sizes.gated), "attn_k": keys, "attn_v": keys}
        if not self._has("attn_qkv.weight"):  # a layer that shares keys and values may still store its own
            spare = ("attn_k", "attn_v") if shares else ("attn_v",) if sizes.norms_values else ()
            parts = {stem: size for stem, size in parts.items() if stem not in spare or self._has(f"{stem}.weight")}
        qkv = self._merged("attn_qkv", parts)
        q_norm, k_norm = names.QK_NORMS
        normed = (sizes.head_size,) * 2 if self.hparams.norms_heads_apart else (queries, keys)
        attention = sizes._replace(
            keys_are_values=len(qkv) == 2,
            q_norm=self._particular(q_norm, normed[0]),
            k_norm=(self._optional if shares else self._particular)(k_norm, normed[1]),
            sinks=self._particular(names.SINKS, sizes.heads),
        )
        return attention, qkv[:1] if shares else qkv, self._linear("attn_output", self.hparams.hidden, queries)

    def _short_conv(self, sizes: Recurrence) -> tuple[Recurrence, Fused, Linear]:
        hidden = self.hparams.hidden
        factor, gate, values = _split(self._linear("shortconv.in_proj", 3 * hidden), [hidden] * 3)
        recurrence = sizes._replace(conv=self._take("shortconv.conv.weight", hidden, sizes.taps))
        return recurrence, (factor, values, gate), self._linear("shortconv.out_proj", hidden)

    def _delta_net(self, sizes: Recurrence) -> tuple[Recurrence, Fused, Linear]:
        values = sizes.heads * sizes.head_size
        qkv, gate = self._merged("attn_qkv_gate", {"attn_qkv": sizes.channels, "attn_gate": values})
        if sizes.grouped:
            by_head: Fused = (self._linear("ssm_ba", 2 * sizes.heads),)
        else:
            by_head = self._merged("ssm_beta_alpha", {"ssm_beta": sizes.heads, "ssm_alpha": sizes.heads})
        recurrence = sizes._replace(
            conv=self._take("ssm_conv1d.weight", sizes.channels, sizes.taps),
            decay_rates=self._take("ssm_a", sizes.heads),
            step_biases=self._take("ssm_dt.bias", sizes.heads),
            norm=self._norm("ssm_norm", sizes.head_size),
        )
        return recurrence, (qkv, *by_head, gate), self._linear("ssm_out", self.hparams.hidden, values)

    def _mlps(self, neurons: int) -> tuple[MlpTensors, MlpTensors | None]:
        """Return the layer's experts or dense MLP, and any MLP that every token takes besides."""
        hparams = self.hparams
        norm = self._pre_norm(self.hparams.traits.mlp_norm)
        if not (hparams.experts and self._has("ffn_gate_inp.weight")):
            return self._dense(neurons, norm), None
        routed = self._routed(norm)
        if hparams.traits.beside_dense:
            routed = routed._replace(
                norm=self._norm("pre_ffw_norm_2"),
                post_norm=self._norm("post_ffw_norm_2"),
                router_norm=self._take("ffn_gate_inp.scale", hparams.hidden),
                router_scale=hparams.hidden**-0.5,
            )
            return routed, self._dense(neurons, norm)._replace(post_norm=self._norm("post_ffw_norm_1"))
        if not self._expects(names.SHARED_EXPERT):
            return routed, None
        shared = self._dense(self._width(names.SHARED_EXPERT), norm, "_shexp")
        return routed, shared._replace(gate=self._particular(names.SHARED_GATE, hparams.hidden))

    def _dense(self, neurons: int, norm: Tensor | None, suffix: str = "") -> MlpTensors:
        if not neurons:
            raise self.file.damaged(f"{self._prefix}ffn_gate_inp.weight is missing, and no dense MLP has a width")
        if self._has(f"ffn_gate{suffix}.weight") or not self._has(f"ffn_up{suffix}.weight"):
            gate_up = tuple(self._linear(f"ffn_{name}{suffix}", neurons) for name in ("gate", "up"))
        else:
            gate_up = _split(self._linear(f"ffn_up{suffix}", 2 * neurons), [neurons] * 2)
        return MlpTensors(
            [Expert(gate_up, (self._linear(f"ffn_down{suffix}", self.hparams.hidden, neurons),))], neurons, norm
        )

    def _routed(self, norm: Tensor | None) -> MlpTensors:
        hparams = self.hparams
        neurons = self._width("ffn_down_exps.weight")
        if self._has("ffn_gate_up_exps.weight"):
            pairs = [_split(both, [neurons] * 2) for both in self._stacked("ffn_gate_up_exps", 2 * neurons)]
        else:
            pairs = list(
                zip(self._stacked("ffn_gate_exps", neurons), self._stacked("ffn_up_exps", neurons), strict=True)
            )
        downs = self._stacked("ffn_down_exps", hparams.hidden, neurons)
        return MlpTensors(
            [Expert(gate_up, (down,)) for gate_up, down in zip(pairs, downs, strict=True)],
            neurons,
            norm,
            active=hparams.active,
            router=(self._linear("ffn_gate_inp", hparams.experts),),
            selection_bias=self._particular(names.SELECTION_BIAS, hparams.experts),
            expert_scales=self._particular(names.EXPERT_SCALES, hparams.experts),
            sigmoid=hparams.sigmoid,
            renormalizes=hparams.renormalizes,
            scale=hparams.routed_scale,
        )

    def _width(self, name: str) -> int:
        """Return the neurons that a down projection reads. Writers disagree on the keys for an expert's."""
        tensor = self._left.get(self._prefix + name)
        if tensor is None or not 0 < tensor.shape[-1] <= MOST_OF_ANY:
            raise self.file.damaged(f"{self._prefix}{name} is {list(tensor.shape) if tensor else 'missing'}")
        return tensor.shape[-1]

    def _merged(self, stem: str, parts: dict[str, int]) -> Fused:
        """Return matrices that are stored each under its own name, or as one under `stem`."""
        if self._has(f"{stem}.weight"):
            return _split(self._linear(stem, sum(parts.values())), list(parts.values()))
        return tuple(itertools.starmap(self._linear, parts.items()))

    def _stacked(self, stem: str, outputs: int, inputs: int | None = None) -> Fused:
        """Return each expert's matrix."""
        shape = self.hparams.experts, outputs
        weight = self._take(f"{stem}.weight", *shape, inputs or self.hparams.hidden)
        return _split(self._matrix(weight, self._bias(stem, *shape)), [outputs] * self.hparams.experts)

    def _linear(self, stem: str, outputs: int, inputs: int | None = None) -> Linear:
        weight = self._take(f"{stem}.weight", outputs, inputs or self.hparams.hidden)
        return self._matrix(weight, self._bias(stem, outputs))

    def _matrix(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        block = NATIVE[weight.type] if weight.type in self._native else WIDENED
        return Linear(weight, block, bias, self._layouts.get(weight.name, "usual"))

    def _bias(self, stem: str, *shape: int) -> Tensor | None:
        bias = self._optional(f"{stem}.bias", *shape)
        if not bias:
            return None
        if block_of(bias.type).weights > 1:
            raise self.file.damaged(f"{bias.name} is in {bias.type} blocks, and a bias must be floats")
        return replace(bias, shape=(math.prod(shape),))

    def _norm(self, stem: str, size: int | None = None) -> Tensor:
        return self._take(f"{stem}.weight", size or self.hparams.hidden)

    def _pre_norm(self, stem: str) -> Tensor | None:
        return self._norm(stem) if self.hparams.traits.pre_norms else None

    def _expects(self, name: str) -> bool:
        return name in self.hparams.traits.needs or (name in self.hparams.traits.allows and self._has(name))

    def _particular(self, name: str, size: int) -> Tensor | None:
        """Return a vector that only some architectures have."""
        return self._take(name, size) if self._expects(name) else None

    def _optional(self, name: str, *shape: int) -> Tensor | None:
        return self._take(name, *shape) if self._has(name) else None

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._left

    def _take(self, name: str, *shape: int) -> Tensor:
        """Return a tensor of the layer that is being read, or before the first, of the model."""
        tensor = self._left.pop(self._prefix + name, None)
        if tensor is None or _squeezed(tensor.shape) != _squeezed(shape):
            found = "missing" if tensor is None else list(tensor.shape)
            raise InputError(
                f"{self.file.path}: {self._prefix}{name} is {found}, but its metadata implies {list(shape)}; "
                "it is damaged or in an old layout, so export it again."
            )
        return replace(tensor, shape=shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Return a shape without its leading ones, which writers may add or leave out."""
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _split(whole: Linear, sizes: list[int]) -> Fused:
    """Cut a matrix by its outputs."""
    weight, block, bias, layout = whole
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return tuple(Linear(weight.rows(*span), block, bias and bias.rows(*span), layout) for span in spans)
