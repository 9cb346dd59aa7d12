"""The tensors that a checkpoint is quantized as. In every format they go by GGUF's names until they are stored."""

from collections.abc import Iterator, Mapping

import torch

from trimtab.formats.gguf.convert.tensors import Converter, Piece, empty_piece
from trimtab.formats.gguf.names import TABLES
from trimtab.formats.gguf.types import EMBEDDING, HEAD
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import decoder_of, path_of
from trimtab.formats.safetensors.weight import Weight

# The parameters around the layers, besides the embedding and the head, by their paths in the decoder.
FINAL_NORMS = ("norm", "norm_f", "embedding_norm")
OUTER_ROLES = {
    "embed_tokens_per_layer.weight": "per_layer_token_embd",
    "per_layer_model_projection.weight": "per_layer_model_proj",
    "per_layer_projection_norm.weight": "per_layer_proj_norm",
    **{f"hc_head.hc_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")},
}


class TensorMap:
    def __init__(
        self,
        converter: Converter,
        original: Checkpoint | None = None,
        tokens: list[int] | None = None,
        computed: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """For a pruned model that is never stored, `converter` has its config, and `original` all the weights."""
        self.converter = converter
        self.checkpoint = converter.checkpoint
        self.architecture = converter.architecture
        self.tokens = tokens
        self.computed = computed or {}  # tensors that follow from the config
        self._original = original or self.checkpoint

        self.outer = self._outer_parameters()
        skeleton = self.checkpoint.skeleton
        self.shapes = {name: tuple(skeleton.get_parameter(path).shape) for name, path in self.outer.items()}
        self.shapes |= {name: tuple(tensor.shape) for name, tensor in self.computed.items()}
        for index in range(len(self.checkpoint.layers)):
            self.shapes |= {piece.name: piece.shape for piece in self.layer_pieces(index)}

    @property
    def tied(self) -> bool:
        return HEAD not in self.shapes

    def layer_pieces(self, index: int) -> Iterator[Piece]:
        """Yield a layer's tensors as pieces with a shape and no bytes."""
        return self.converter.pieces(index, self.checkpoint.meta_layer(index, buffers=True))

    def outer_piece(self, name: str) -> Piece:
        """Return a tensor around the layers likewise."""
        return empty_piece(name, self.shapes[name], self.outer[name].removesuffix(".weight"), self.checkpoint)

    def outer_weight(self, name: str) -> Weight:
        weight = self._original.outer_weight(self.outer[name])
        return weight.take(torch.tensor(self.tokens), 0) if self.tokens and name in TABLES else weight

    def _outer_parameters(self) -> dict[str, str]:
        """Return the paths of the parameters around the layers, by their tensors' names in the file."""
        skeleton = self.checkpoint.skeleton
        decoder = decoder_of(skeleton)
        paths = {EMBEDDING: f"{path_of(skeleton, skeleton.get_input_embeddings())}.weight"}
        roles = OUTER_ROLES | {f"{norm}.weight": self.architecture.traits.final_norm for norm in FINAL_NORMS}
        for path, _ in decoder.named_parameters():
            if path in roles:
                paths[f"{roles[path]}.weight"] = f"{path_of(skeleton, decoder)}.{path}"
        if self.architecture.needs_head or self._original.has_own_head:
            paths[HEAD] = f"{path_of(skeleton, skeleton.get_output_embeddings())}.weight"
        return paths
