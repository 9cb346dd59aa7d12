"""A multi-token prediction head, which llama.cpp drafts from, as the layer that follows the model's last.

The head reads the model's own embedding and output matrix, so any copies of those that it has are left out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Self

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.tensors import Converter, Piece, empty_piece
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.architectures import DraftLayout

NORMS = ("enorm", "hnorm", "shared_head_norm")


class DraftHead:
    def __init__(self, converter: Converter, original: Checkpoint, layout: DraftLayout) -> None:
        """The `converter`'s model may be pruned, and the head then takes the same counts of experts and neurons."""
        self._converter = converter
        self._original = original
        self._layout = layout
        model = converter.checkpoint
        self.place = len(model.layers)
        hidden = model.config.hidden_size
        self.shapes: dict[str, tuple[int, ...]] = {self._name("eh_proj"): (hidden, 2 * hidden)}
        self.shapes |= {self._name(role): (hidden,) for role in NORMS}
        pieces = self._blocks(lambda _, like: model.meta_layer(like, buffers=True))
        self.shapes |= {piece.name: piece.shape for _, piece in pieces}

    @classmethod
    def of(cls, converter: Converter, original: Checkpoint) -> Self | None:
        layout = converter.architecture.draft
        if layout and original.source.may_hold(f"{layout.eh_proj.format(depth=len(original.layers))}.weight"):
            return cls(converter, original, layout)
        return None

    def pieces(self, prune: Callable[[Layer], Layer] = lambda layer: layer) -> list[Piece]:
        """Return the stored head's tensors. One that is not like the model's layers is refused."""
        pieces = [piece for _, piece in self._blocks(lambda ending, _: prune(self._stored_block(ending)))]
        for role in ("eh_proj", *NORMS):
            weight = self._original.weight_ending(self._spelled(getattr(self._layout, role)))
            pieces += [Piece(self._name(role), weight.shape, weight)] if weight else []
        found = {piece.name: piece.shape for piece in pieces}
        for name, shape in self.shapes.items():
            if found.get(name) != shape:
                raise self._unlike(f"it gives no {name} of {list(shape)}")
        return pieces

    def by_stored_name(self, layer_prefix: str) -> dict[str, list[Piece]]:
        """Return pieces with shapes and no bytes, by the names that a checkpoint would give their weights."""
        model = self._converter.checkpoint
        found = defaultdict(list)
        for ending, piece in self._blocks(lambda _, like: model.meta_layer(like, buffers=True)):
            found[f"{ending}.{piece.weight.name}"].append(piece)
        for role in ("eh_proj", *NORMS):
            name = self._name(role)
            module = getattr(self._layout, role)
            found[f"{module}.weight"].append(empty_piece(name, self.shapes[name], module, model))
        inside = layer_prefix.removesuffix("layers")
        return {self._spelled(inside + name if "{depth}" in name else name): own for name, own in found.items()}

    def _blocks(self, layer_of: Callable[[str, int], Layer]) -> Iterator[tuple[str, Piece]]:
        """Yield each piece with its block's name.

        Nemotron's attention and experts are two blocks, so the second's first norm is the one between them.
        """
        layers = self._converter.checkpoint.layers
        for number, (ending, module) in enumerate(self._layout.blocks):
            like = max(index for index, layer in enumerate(layers) if module in dict(layer.named_modules()))
            for piece in self._converter.pieces(self.place, layer_of(ending, like), like):
                is_between = number > 0 and piece.role == "attn_norm"
                name = f"blk.{self.place}.post_attention_norm.weight" if is_between else piece.name
                yield ending, piece._replace(name=name)

    def _stored_block(self, ending: str) -> Layer:
        for prefix in self._original.drafts:
            if prefix.endswith(self._spelled(ending)):
                return self._original.block(prefix)
        raise self._unlike(f"it has no {self._spelled(ending)}")

    def _spelled(self, name: str) -> str:
        return name.format(depth=len(self._original.layers))

    def _name(self, role: str) -> str:
        return f"blk.{self.place}.nextn.{role}.weight"

    def _unlike(self, how: str) -> InputError:
        name = self._original.source.name
        return InputError(f"{name}'s draft head is not like its layers ({how}); --drop-mtp leaves it out.")
