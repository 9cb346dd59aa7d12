"""The places in a model that an SAE can read, and the activations there. None has passed the final norm."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import nn

from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.batches import chunk_rows
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.experts import AttentionOutput, run_mlps
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import LayerwiseModel, Pass

# `mlp` and `attention` are those modules' outputs. `mlp_out` and `attn_out` come after the norm that Gemma has there.
# `heads` is what attention's last matrix takes, and `middle` the residual stream before the MLP is added.
Kind = Literal["input", "heads", "attention", "attn_out", "middle", "mlp", "mlp_out", "output"]
IN_ATTENTION = ("heads", "attention", "attn_out")
CHUNK_TOKENS = {"cpu": 1024, "cuda": 4096}  # a CPU is faster while the temporaries fit its cache


class Site(NamedTuple):
    layer: int
    kind: Kind = "output"


def width_at(checkpoint: Checkpoint, site: Site) -> int:
    """Return the width of the activations at a site, and refuse a site that the model lacks."""
    name = checkpoint.source.name
    count = len(checkpoint.layers)
    if site.layer >= count:
        raise InputError(f"{name} has layers 0 to {count - 1}, and no layer {site.layer}; choose others with --layers.")
    if site.kind in ("input", "output"):
        return checkpoint.config.hidden_size * getattr(checkpoint.config, "hc_mult", 1)
    inner = _inner(checkpoint.layers[site.layer], site.kind) if site.kind in IN_ATTENTION else None
    is_dense = not checkpoint.has_experts(site.layer) and checkpoint.meta_layer(site.layer).mlps
    if (inner is None) if site.kind in IN_ATTENTION else not is_dense:
        raise InputError(f"'{site.kind}' cannot be read in layer {site.layer} of {name}; use an SAE of its output.")
    if inner is not None and site.kind == "heads":
        return inner.get_parameter("weight").numel() // checkpoint.config.hidden_size
    return checkpoint.config.hidden_size


def activations(
    layerwise: LayerwiseModel, rows: Sequence[Row], sites: Sequence[Site]
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each site's index and its [scored tokens, width], in order of layer. No later layer is run."""
    order = sorted(range(len(rows)), key=lambda row: len(rows[row].ids))  # so that batches are full
    tokens = CHUNK_TOKENS[layerwise.device.type]
    chunks = chunk_rows([rows[row] for row in order], layerwise.device, layerwise.packs, tokens, shares_prefixes=False)
    forward = Pass(layerwise, chunks, len(chunks), shared=False)
    states = forward.embed()
    scored = _scored_places(rows, order).to(layerwise.device)
    for index in range(max((site.layer for site in sites), default=-1) + 1):
        layer = layerwise.load(index)
        here = {n: site.kind for n, site in enumerate(sites) if site.layer == index}
        attention, found = _attend(forward, layer, states, [kind for kind in here.values() if kind in IN_ATTENTION])
        written = run_mlps(layer, attention)
        found |= {"input": states, "middle": attention.rest, "mlp": written, "mlp_out": written}
        norm = layer.layer.family.norm_after_mlp
        if "mlp_out" in here.values() and norm:
            found["mlp_out"] = written.map(layer.module.get_submodule(norm))
        states = forward.join(layer, states, attention.rest, written)
        found["output"] = states
        for number, kind in here.items():
            # Gemma 4's states go on past the stream, with the keys and values that its layers share.
            values = torch.cat(list(found[kind]))[scored, : width_at(layerwise.checkpoint, sites[number])]
            if not values.isfinite().all():
                raise InputError(
                    f"{layerwise.checkpoint.source.name} gives non-finite states in layer {index}; restore its weights."
                )
            yield number, values


def _scored_places(rows: Sequence[Row], order: list[int]) -> torch.Tensor:
    """Return where the rows' scored tokens stand once the rows are put in that order."""
    starts = dict(zip(order, accumulate((len(rows[row].ids) for row in order), initial=0), strict=False))
    places = [starts[n] + at for n, row in enumerate(rows) for at, is_scored in enumerate(row.scored) if is_scored]
    return torch.tensor(places, dtype=torch.long)


def _inner(layer: nn.Module, kind: Kind) -> nn.Module | None:
    """Return the module whose output is this kind of site, or for `heads`, whose input is."""
    modules = dict(layer.named_modules())
    if kind == "attn_out" and "post_feedforward_layernorm" in modules:
        return modules["post_attention_layernorm"]
    return modules.get("self_attn.o_proj", modules.get("attn.c_proj"))


def _attend(
    forward: Pass, layer: LoadedLayer, states: ChunkedTensor, kinds: list[Kind]
) -> tuple[AttentionOutput, dict[Kind, ChunkedTensor]]:
    caught: dict[Kind, list[torch.Tensor]] = {kind: [] for kind in kinds}
    for kind in caught:
        module = _inner(layer.module, kind)
        assert module is not None, "`width_at` checked"
        module.register_forward_hook(
            lambda _, given, result, kind=kind: caught[kind].append(given[0] if kind == "heads" else result)
        )
    attention = forward.attend(layer, states)

    def unpadded(batches: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        for chunk in forward.chunks:
            places = torch.cat([batch.tokens for batch in chunk.batches]).argsort()
            yield torch.cat([batch.unpad(batches.pop(0)) for batch in chunk.batches])[places]

    return attention, {kind: forward.chunked(unpadded(list(batches))) for kind, batches in caught.items()}
