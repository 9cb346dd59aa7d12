"""Builds transformers' decoder as LiteRT graphs, one for each length: `ids` and `valid` in, and `hidden` out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trimtab.decider.litert import ops
from trimtab.decider.litert.tflite import Array, FlatBufferFile, GraphBuilder, Matrix, Node
from trimtab.errors import InputError
from trimtab.models.families import FAMILIES
from trimtab.system.progress import progress

EMBEDDING = "embed_tokens"
ONLY_SIGNATURE = "serving_default"
RUN_THE_CHECKPOINT = "give the checkpoint itself to `trimtab decide ask`"


def check_family(name: str, config: Any) -> None:
    if FAMILIES[config.model_type].litert_norm_offset is None:
        raise InputError(
            f"{name} is of type {config.model_type!r}, which has no LiteRT graph; "
            f"use Llama, Mistral, Qwen2, Qwen3 or Qwen3.5, or {RUN_THE_CHECKPOINT}."
        )
    if config.hidden_act != "silu":
        raise InputError(f"{name}'s activation, {config.hidden_act}, has no LiteRT graph; {RUN_THE_CHECKPOINT}.")


def write_graphs(decoder: Any, matrices: Mapping[str, Matrix], lengths: Sequence[int], path: Path) -> None:
    """Write a graph for each length. `matrices` has the embedding and every linear map, by its module's name."""
    file = FlatBufferFile()
    for length in progress(lengths, "Building the graphs"):
        signature = f"prefill_{length}" if len(lengths) > 1 else ONLY_SIGNATURE
        graph = GraphBuilder(file, signature)
        inputs = {"ids": graph.tensor((1, length), "int32", "ids"), "valid": graph.tensor((1, length), name="valid")}
        file.add(signature, graph, inputs, {"hidden": _Prefill(decoder, matrices, inputs["valid"]).run(inputs["ids"])})
    file.write(path)


class _Prefill:
    """Builds one length's graph. Between layers, states are [1, 1, L, hidden]."""

    def __init__(self, decoder: Any, matrices: Mapping[str, Matrix], valid: Node) -> None:
        self.decoder = decoder
        self.config = decoder.config
        self.matrices = matrices
        self.valid = valid
        self.names = {module: name for name, module in decoder.named_modules()}
        self.length = valid.shape[1]
        positions = torch.arange(self.length, device=decoder.device)[None]
        self.angles = [_array(table[0]) for table in decoder.rotary_emb(positions.float(), positions)]
        self.masks: dict[int | None, Node] = {}

    def run(self, ids: Node) -> Node:
        graph = ids.graph
        table = self.matrices[EMBEDDING]
        inputs = [ids.reshape(-1), graph.store(table, EMBEDDING)]
        x = graph.add("EMBEDDING_LOOKUP", inputs, (self.length, self.config.hidden_size)).reshape(1, 1, self.length, -1)
        x = x if table.column_scales is None else x * table.column_scales
        x = x if table.mean is None else x + table.mean
        for layer in self.decoder.layers:
            normed = self.norm(x, layer.input_layernorm)
            is_linear = hasattr(layer, "linear_attn")
            x += self.delta_net(normed, layer.linear_attn) if is_linear else self.attention(normed, layer.self_attn)
            normed = self.norm(x, layer.post_attention_layernorm)
            mlp = layer.mlp
            gate = self.linear(normed, mlp.gate_proj)
            up = self.linear(normed, mlp.up_proj)
            x += self.linear(ops.silu(gate) * up, mlp.down_proj)
        return self.norm(x, self.decoder.norm).reshape(1, self.length, -1)

    def attention(self, x: Node, module: Any) -> Node:
        width = module.head_dim
        kv_heads = self.config.num_key_value_heads
        gate = None
        query = self.by_head(self.linear(x, module.q_proj), self.config.num_attention_heads)
        key = self.by_head(self.linear(x, module.k_proj), kv_heads)
        value = self.by_head(self.linear(x, module.v_proj), kv_heads)
        if query.shape[3] > width:  # Qwen3.5 projects an output gate beside each query
            gate = query.part(3, width, width)
            query = query.part(3, 0, width)
        if hasattr(module, "q_norm"):
            query = self.norm(query, module.q_norm)
            key = self.norm(key, module.k_norm)
        window = getattr(self.config if self.config.model_type == "mistral" else module, "sliding_window", None)
        if window not in self.masks:
            self.masks[window] = ops.attention_mask(self.valid, window)
        query = ops.rope(query * module.scaling, *self.angles)
        key = ops.rope(key, *self.angles)
        mixed = ops.attend(query, key, value, self.masks[window])
        return self.linear(self.merged(mixed * gate.apply("LOGISTIC") if gate else mixed), module.o_proj)

    def delta_net(self, x: Node, module: Any) -> Node:
        x = x * self.valid.reshape(1, 1, -1, 1)
        heads = module.num_v_heads
        width = module.key_dim
        taps = _array(module.conv1d.weight[:, 0])
        mixed = ops.silu(ops.causal_convolution(self.linear(x, module.in_proj_qkv), taps))

        def shared(start: int) -> Node:
            """Return the query or the key, repeated for the value heads that share it."""
            own = ops.l2_norm(self.by_head(mixed.part(3, start, width), module.num_k_heads), 1e-6)
            return own.join(2, *[own] * (heads // module.num_k_heads - 1)).reshape(1, heads, self.length, -1)

        decay = ops.softplus(self.linear(x, module.in_proj_a) + _array(module.dt_bias)) * _array(-module.A_log.exp())
        beta = self.linear(x, module.in_proj_b).apply("LOGISTIC")
        value = mixed.part(3, 2 * width, module.value_dim)
        value = self.by_head(value, heads)
        decay = self.by_head(decay, heads)
        beta = self.by_head(beta, heads)
        output = ops.delta_rule(shared(0) * module.head_k_dim**-0.5, shared(width), value, decay, beta)
        normed = ops.rms_norm(output, _array(module.norm.weight), self.config.rms_norm_eps)
        return self.linear(self.merged(normed) * ops.silu(self.linear(x, module.in_proj_z)), module.out_proj)

    def norm(self, x: Node, module: Any) -> Node:
        weight = _array(module.weight) + (FAMILIES[self.config.model_type].litert_norm_offset or 0)
        return ops.rms_norm(x, weight, self.config.rms_norm_eps)

    def linear(self, x: Node, module: Any) -> Node:
        name = self.names[module]
        return x.linear(self.matrices[name], None if module.bias is None else _array(module.bias), name)

    def by_head(self, x: Node, heads: int) -> Node:
        return x.reshape(1, self.length, heads, -1).swap(1, 2)

    def merged(self, x: Node) -> Node:
        return x.swap(1, 2).reshape(1, 1, self.length, -1)


def _array(tensor: torch.Tensor) -> Array:
    return tensor.float().cpu().numpy()
