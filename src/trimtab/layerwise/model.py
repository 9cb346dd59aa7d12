"""Runs a checkpoint one layer at a time over all rows.

A layer runs in two halves. Its module goes over every batch with the MLP silent, which leaves what the MLP was
given. Then each expert is decoded once, and takes all of its tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import nn

from trimtab.data.rows import Row
from trimtab.evaluate.predictor import BLOCK
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.spill import Spillable
from trimtab.layerwise import ranks
from trimtab.layerwise.batches import CHUNK_TOKENS, Batch, Chunk, chunk_rows
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import compute_dtype
from trimtab.layerwise.experts import AttentionOutput, GradientTap, run_mlps, run_mlps_on
from trimtab.layerwise.footprint import chunk_tokens
from trimtab.layerwise.fp8_inputs import with_fp8_inputs
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.layer import LoadedLayer, MlpFunction, input_groups
from trimtab.layerwise.outer import Entrance, Head, load_head
from trimtab.layerwise.packed_attention import can_pack
from trimtab.layerwise.prefetch import Prefetcher
from trimtab.layerwise.routing import Routing
from trimtab.layerwise.shared_kv import SharedKV
from trimtab.layerwise.vision.showing import shown_in
from trimtab.layerwise.vision.sight import Sight


class LayerwiseModel:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, sight: Sight | None = None, fp8_inputs: bool = False
    ) -> None:
        self._fp8_inputs = fp8_inputs
        self.checkpoint = checkpoint
        self.sight = sight
        self.device = device
        self.dtype = compute_dtype(device, checkpoint.dtype)
        self.packs = can_pack(checkpoint) and not sight  # images have masks and positions of their own
        self.chunk_tokens = chunk_tokens(checkpoint, device)
        self.head_tokens = BLOCK * max(1, self.chunk_tokens // CHUNK_TOKENS)  # whose logits are held at once
        key = checkpoint.family.residual_scale_key
        self.residual_scale: float = getattr(checkpoint.config, key) if key else 1.0
        key = checkpoint.family.streams_key
        self.streams: int = getattr(checkpoint.config, key) if key else 1  # each of which starts as the embedding
        self.shared_kv = SharedKV(checkpoint.config) if getattr(checkpoint.config, "num_kv_shared_layers", 0) else None
        self._prefetcher = Prefetcher(checkpoint, device) if device.type == "cuda" else None

    @property
    def layout(self) -> str:
        """Return what saved states depend on, besides the model and the rows."""
        return f"{self.dtype} in chunks of {self.chunk_tokens}"

    @cached_property
    def entrance(self) -> Entrance:
        return Entrance(self.checkpoint, self.device, self.dtype, self.packs)

    @cached_property
    def state_shape(self) -> tuple[int, ...]:
        """Return the shape of one token's state inside the model. Between layers, it is flat."""
        if self.shared_kv:
            return (self.shared_kv.width,)
        return tuple(self.entrance.call(torch.zeros(1, 1, dtype=torch.long), 0)[0][0].shape[2:])

    def over(self, rows: Sequence[Row], validation: Sequence[Row] | None = None, *, shared: bool = False) -> "Pass":
        """Return a pass over the rows, in order. With `shared`, this rank takes only its part of them."""
        own = slice(ranks.rank(), None, ranks.count()) if shared else slice(None)
        if self.sight:
            self.sight.look_at(row.ids for row in (*rows[own], *(validation or ())[own]))
        train = chunk_rows(rows[own], self.device, self.packs, self.chunk_tokens)
        rest = [] if validation is None else chunk_rows(validation[own], self.device, self.packs, self.chunk_tokens)
        return Pass(self, train + rest, len(train), shared)

    def stored(self, index: int) -> Layer:
        """Return the checkpoint's layer, which a GPU then holds."""
        return self._prefetcher.layer(index) if self._prefetcher else self.checkpoint.layer(index)

    def load(
        self, index: int, layer: Layer | None = None, skeleton: nn.Module | None = None, *, packs: bool = True
    ) -> LoadedLayer:
        """Load the checkpoint's layer, or one that was made from it. It takes packed rows if it `packs` and can."""
        checkpoint = self.checkpoint
        layer = layer or self.stored(index)
        skeleton = skeleton or checkpoint.layers[index]
        packs = packs and self.packs
        loaded = LoadedLayer.load(index, layer, skeleton, checkpoint.skeleton, self.dtype, self.device, packs)
        return with_fp8_inputs(loaded) if self._fp8_inputs else loaded

    def load_head(self, dtype: torch.dtype = torch.float32) -> Head:
        """Scoring needs float32, because bfloat16 logits tie."""
        return load_head(self.checkpoint, self.device, self.state_shape, dtype)


@dataclass(frozen=True)
class Pass:
    """One set of rows on its way through the model. The first `train_chunks` are train, and the rest validation."""

    layerwise: LayerwiseModel
    chunks: list[Chunk]
    train_chunks: int
    shared: bool

    @property
    def validation(self) -> "Pass":
        return replace(self, chunks=self.chunks[self.train_chunks :], train_chunks=0)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over the ranks that share the rows."""
        return ranks.all_reduce(tensor) if self.shared else tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the rows of the tensors of all the ranks that share the rows."""
        return torch.cat(ranks.all_gather(tensor.cpu())).to(tensor.device) if self.shared else tensor

    def chunked(self, chunks: Iterable[torch.Tensor]) -> ChunkedTensor:
        return ChunkedTensor([Spillable(chunk) for chunk in chunks], self.train_chunks, self.shared)

    def embed(self) -> ChunkedTensor:
        def embedded(batch: Batch) -> torch.Tensor:
            shown = shown_in(self.layerwise.sight, batch.ids)
            stream = self.layerwise.entrance.call(batch.ids, 0, batch.packing, shown)[0][0]
            return nn.functional.pad(stream, (0, self.layerwise.state_shape[-1] - stream.shape[-1]))

        return self._by_batch(embedded)

    def final_states(self, journal: Journal, name: str, label: str) -> ChunkedTensor:
        loop = journal.loop(name, range(len(self.layerwise.checkpoint.layers)), label)
        states = self.embed()
        states = loop.carried("states", states) or states
        for index in loop:
            states = self.run(self.layerwise.load(index), states)
            loop.finish(states=states)
        return states

    def run(self, layer: LoadedLayer, states: ChunkedTensor) -> ChunkedTensor:
        attention = self.attend(layer, states)
        return self.join(layer, states, attention.rest, run_mlps(layer, attention))

    def run_each(self, layer: LoadedLayer, variants: Sequence[ChunkedTensor]) -> list[ChunkedTensor]:
        """Run the layer on several states of these rows, with each expert decoded once for all of them."""
        if not variants:
            return []
        count = len(self.chunks)
        repeated = replace(self, chunks=self.chunks * len(variants))
        stacked = replace(variants[0], chunks=[chunk for variant in variants for chunk in variant.chunks])
        after = repeated.run(layer, stacked)
        return [replace(after, chunks=after.chunks[at : at + count]) for at in range(0, len(after.chunks), count)]

    def attend(self, layer: LoadedLayer, states: ChunkedTensor) -> AttentionOutput:
        """Run the layer's first half, with its MLP silent. What it returns has no padding."""
        by_chunk = [list(map(Spillable, self._attend(layer, *pair))) for pair in zip(self.chunks, states, strict=True)]
        rest, inputs, experts, gates = (replace(states, chunks=parts) for parts in zip(*by_chunk, strict=True))
        return AttentionOutput(rest, inputs, Routing(experts, gates, is_dense=not layer.layer.experts))

    def attend_watching(
        self, layer: LoadedLayer, states: ChunkedTensor, paths: Sequence[str]
    ) -> tuple[ChunkedTensor, list[ChunkedTensor]]:
        """Return `attend`'s `rest`, and the inputs that the layer's modules at `paths` were given on the way."""
        rest = []
        inputs = {path: list[Spillable]() for path in paths}
        for chunk, entering in zip(self.chunks, states, strict=True):
            seen = {path: list[torch.Tensor]() for path in paths}
            with ExitStack() as hooks:
                for path, own in seen.items():
                    watch = layer.module.get_submodule(path).register_forward_pre_hook
                    hooks.enter_context(watch(lambda _, arguments, own=own: own.append(arguments[0])))
                rest.append(Spillable(self._attend(layer, chunk, entering)[0]))
            for path, own in seen.items():
                module = layer.module.get_submodule(path)
                whole = entering.new_empty(chunk.size, input_groups(module) * module.get_parameter("weight").shape[1])
                for batch, padded in zip(chunk.batches, own, strict=True):
                    whole[batch.tokens] = batch.unpad(padded).to(whole.dtype)
                inputs[path].append(Spillable(whole))
        return replace(states, chunks=rest), [replace(states, chunks=chunks) for chunks in inputs.values()]

    def attend_from(
        self, layer: LoadedLayer, states: ChunkedTensor, path: str, inputs: ChunkedTensor
    ) -> AttentionOutput:
        """Do as `attend`, from the known `inputs` of its output projection at `path`, and skip the work before that."""
        block_path = path.rpartition(".")[0]
        if block_path != "self_attn" or self.layerwise.shared_kv:  # others return, or leave behind, more than outputs
            return self.attend(layer, states)
        block = layer.module.get_submodule(block_path)
        projection = layer.module.get_submodule(path)
        by_batch = (batch.pad(own) for chunk, own in zip(self.chunks, inputs, strict=True) for batch in chunk.batches)
        block.forward = lambda *_, **__: (projection(next(by_batch)), None)
        try:
            return self.attend(layer, states)
        finally:
            del block.forward

    def join(
        self, layer: LoadedLayer, states: ChunkedTensor, rest: ChunkedTensor, outputs: ChunkedTensor
    ) -> ChunkedTensor:
        """Return the states after the layer, given those before it and its MLP's outputs."""
        family = layer.layer.family
        if not family.plain_residual:  # only the layer knows how the outputs enter its state, so it runs again
            return self._by_batch(
                lambda batch, before, given: self._call(layer, batch, batch.pad(before), lambda *_: batch.pad(given)),
                states,
                outputs,
            )
        norm = layer.module.get_submodule(family.norm_after_mlp) if family.norm_after_mlp else nn.Identity()
        return rest.map(lambda rest, given: rest.add(norm(given), alpha=self.layerwise.residual_scale), outputs)

    def backward(
        self, layer: LoadedLayer, states: ChunkedTensor, gradient: ChunkedTensor, taps: Sequence[GradientTap] = ()
    ) -> ChunkedTensor:
        """Return the gradient at the `states` that enter the layer, given the gradient at its output."""
        mlp = partial(run_mlps_on, layer, taps)

        def back(chunk: Chunk, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
            total = torch.zeros_like(before)
            for batch in chunk.batches:
                inputs = batch.pad(before).detach().requires_grad_()
                with torch.enable_grad():
                    outputs = self._call(layer, batch, inputs, partial(_at_own_tokens, mlp, batch))
                    outputs = batch.unpad(outputs)
                [found] = torch.autograd.grad(outputs, inputs, after[batch.tokens])
                total.index_add_(0, batch.places.flatten(), found.flatten(0, 1))  # a prefix's is summed over its rows
            return total

        return self.chunked(map(back, self.chunks, states, gradient))

    def _attend(self, layer: LoadedLayer, chunk: Chunk, states: torch.Tensor) -> list[torch.Tensor]:
        checkpoint = self.layerwise.checkpoint
        routed = (chunk.size, checkpoint.active_experts if layer.layer.experts else 1)
        rest = torch.empty_like(states)
        inputs = states.new_zeros(chunk.size, checkpoint.config.hidden_size)
        given = inputs, states.new_zeros(routed, dtype=torch.long), states.new_zeros(routed, dtype=torch.float32)

        def record(batch: Batch, *arguments: torch.Tensor) -> torch.Tensor:
            for whole, part in zip(given, arguments, strict=True):
                whole[batch.tokens] = batch.unpad(part).to(whole.dtype)
            return torch.zeros_like(arguments[0])

        for batch in chunk.batches:
            rest[batch.tokens] = batch.unpad(self._call(layer, batch, batch.pad(states), partial(record, batch)))
        return [rest, *given]

    def _call(self, layer: LoadedLayer, batch: Batch, states: torch.Tensor, mlp: MlpFunction) -> torch.Tensor:
        shown = shown_in(self.layerwise.sight, batch.ids)
        (_, *args), kwargs = self.layerwise.entrance.call(batch.ids, layer.index, batch.packing, shown)
        layer.stub.mlp = mlp
        states = states.view(*batch.ids.shape, *self.layerwise.state_shape)
        if shown:
            states = shown.before_layer(layer.index, states)
        try:
            carrier = self.layerwise.shared_kv
            if carrier:
                shared = kwargs["shared_kv_states"]
                return carrier.pack(layer.module(carrier.unpack(states, shared), *args, **kwargs), shared)
            return layer.module(states, *args, **kwargs)
        finally:
            del layer.stub.mlp  # it holds a chunk's tensors

    def _by_batch(self, function: Callable[..., torch.Tensor], *operands: ChunkedTensor) -> ChunkedTensor:
        """Gather states from a function that takes a batch and the operands' chunks, and gives them padded."""
        model = self.layerwise

        def whole(chunk: Chunk, *tensors: torch.Tensor) -> torch.Tensor:
            result = torch.empty(chunk.size, *model.state_shape, dtype=model.dtype, device=model.device).flatten(1)
            for batch in chunk.batches:
                result[batch.tokens] = batch.unpad(function(batch, *tensors))
            return result

        return self.chunked(map(whole, self.chunks, *operands))


def _at_own_tokens(mlp: MlpFunction, batch: Batch, *arguments: torch.Tensor) -> torch.Tensor:
    """Run an MLP without the batch's padding and repeated prefixes, whose outputs are never used."""
    if batch.packing:
        return mlp(*arguments)
    outputs = torch.zeros_like(arguments[0])
    outputs[batch.own.flatten()] = mlp(*map(batch.unpad, arguments))
    return outputs
