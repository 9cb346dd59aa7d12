"""Maps a GGUF's tensors to the core's model. Every shape is checked here, and no tensor is left over."""

from collections.abc import Collection
from typing import NamedTuple

from trimtab.engine.hparams import Hparams
from trimtab.errors import InputError
from trimtab.gguf.header import Gguf, Tensor
from trimtab.gguf.types import EMBEDDING, HEAD, NATIVE, Block

NORMS = {"attention_norm": "attn_norm", "mlp_norm": "ffn_norm", "q_norm": "attn_q_norm", "k_norm": "attn_k_norm"}
NORMS |= {"post_attention_norm": "post_attention_norm", "post_mlp_norm": "post_ffw_norm"}
WIDENED = NATIVE["Q8_0"]  # what a type with no kernel becomes


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    block: Block  # the type that it runs in
    bias: Tensor | None = None


Fused = tuple[Linear, ...]  # they read the same inputs, and run as one matrix


class GgufLayer(NamedTuple):
    norms: dict[str, Tensor]  # by the core's names
    qkv: Fused
    out: Fused
    router: Fused
    experts: list[tuple[Fused, Fused]]  # gate and up, then down


class GgufModel:
    def __init__(self, file: Gguf, native: Collection[str] = NATIVE) -> None:
        """Matrices of the `native` types run from their own bits, and the others are widened."""
        self._native = native
        self.file, self.hparams, self._left = file, Hparams(file), dict(file.tensors)
        table = self.hparams.vocabulary, self.hparams.hidden
        self.embedding: Fused = (self._matrix(self._take(EMBEDDING, *table)),)
        self.head: Fused = (self._matrix(self._take(HEAD, *table)),) if HEAD in self._left else self.embedding
        self.final_norm = self._take("output_norm.weight", self.hparams.hidden)
        self.rope_divisors = self._optional("rope_freqs.weight", self.hparams.rotated // 2)
        self.layers = [self._layer(f"blk.{index}.") for index in range(self.hparams.depth)]
        for name in self._left:
            raise InputError(
                f"{file.path} has the tensor {name[:64]!r}, for which the engine has no place; run it in llama.cpp."
            )

    @property
    def types(self) -> set[str]:
        """The types that the embedding and the matrices run in."""
        return {part.block.type for fused in (self.embedding, *self.matrices()) for part in fused}

    def matrices(self, experts: int | None = None) -> list[Fused]:
        """Return the head and the layers' matrices, with all of each layer's experts or only so many."""
        found = [self.head]
        for layer in self.layers:
            found += [layer.qkv, layer.out, layer.router, *(one for pair in layer.experts[:experts] for one in pair)]
        return found

    def _layer(self, prefix: str) -> GgufLayer:
        hparams = self.hparams
        hidden = hparams.hidden
        queries, keys = (heads * hparams.head_size for heads in (hparams.heads, hparams.kv_heads))
        sizes = {"q_norm": queries, "k_norm": keys}
        sizes = dict.fromkeys(sizes, hparams.head_size) if hparams.norms_heads_apart else sizes
        gates, ups = (self._experts(prefix + name, hparams.neurons, hidden) for name in ("ffn_gate", "ffn_up"))
        downs = self._experts(prefix + "ffn_down", hidden, hparams.neurons)
        return GgufLayer(
            norms={
                name: self._take(f"{prefix}{NORMS[name]}.weight", sizes.get(name, hidden))
                for name in ("attention_norm", "mlp_norm", *hparams.norms)
            },
            qkv=self._qkv(prefix, queries, keys),
            out=(self._linear(prefix + "attn_output", hidden, queries),),
            router=(self._linear(prefix + "ffn_gate_inp", hparams.experts, hidden),) if hparams.routed else (),
            experts=[((gate, up), (down,)) for gate, up, down in zip(gates, ups, downs, strict=True)],
        )

    def _qkv(self, prefix: str, queries: int, keys: int) -> Fused:
        if f"{prefix}attn_qkv.weight" in self._left:
            whole = self._linear(prefix + "attn_qkv", queries + 2 * keys, self.hparams.hidden)
            spans = (0, queries), (queries, keys), (queries + keys, keys)
            return tuple(
                self._matrix(whole.weight.rows(*span), whole.bias and whole.bias.rows(*span)) for span in spans
            )
        sizes = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        return tuple(self._linear(prefix + name, size, self.hparams.hidden) for name, size in sizes.items())

    def _experts(self, stem: str, outputs: int, inputs: int) -> list[Linear]:
        if not self.hparams.routed:
            return [self._linear(stem, outputs, inputs)]
        stacked = self._take(f"{stem}_exps.weight", self.hparams.experts, outputs, inputs)
        return [self._matrix(stacked.rows(number * outputs, outputs)) for number in range(self.hparams.experts)]

    def _linear(self, stem: str, outputs: int, inputs: int) -> Linear:
        return self._matrix(self._take(f"{stem}.weight", outputs, inputs), self._optional(f"{stem}.bias", outputs))

    def _matrix(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(weight, NATIVE[weight.type] if weight.type in self._native else WIDENED, bias)

    def _optional(self, name: str, size: int) -> Tensor | None:
        return self._take(name, size) if name in self._left else None

    def _take(self, name: str, *shape: int) -> Tensor:
        tensor = self._left.pop(name, None)
        # Writers may leave out leading ones.
        if tensor is None or (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != shape:
            found = "missing" if tensor is None else list(tensor.shape)
            raise InputError(
                f"{self.file.path}: {name} is {found}, but its metadata implies {list(shape)}; "
                "it is damaged or in an old layout, so export it again."
            )
        return Tensor(name, shape, tensor.type, tensor.start)
