"""Feeds images' features to a decoder as the model around it would: with their positions, and with their mask."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise.vision.sight import Run, Sight

Inputs = dict[str, Any]


class Shown:
    """The images in a batch of ids, [rows, length], on the host. `present` is false at any padding on the left."""

    def __init__(self, sight: Sight, ids: torch.Tensor, present: torch.Tensor | None = None) -> None:
        self._ids = ids
        self._present = torch.ones_like(ids, dtype=torch.bool) if present is None else present
        self._runs = [list(sight.runs(row)) for row in ids.tolist()]
        self._is_image = ids < 0
        self._features = torch.cat([sight.features(run.seen)[run.tokens] for runs in self._runs for run in runs])

    @contextmanager
    def to(self, decoder: Any) -> Iterator[None]:
        """Replace the inputs of the decoder's next call. Any later calls are steps that continue the rows."""
        positions = self._positions() if any(run.seen.layout.columns for runs in self._runs for run in runs) else None
        steps = 0

        def replace_inputs(_: Any, arguments: tuple[Any, ...], inputs: Inputs) -> tuple[tuple[Any, ...], Inputs]:
            nonlocal steps
            if not steps:
                inputs = inputs | self._first_inputs(decoder, inputs)
            if positions is not None:
                own = positions[..., -1:] + steps if steps else positions
                inputs["position_ids"] = upload(own, decoder.get_input_embeddings().weight.device)
            steps += 1
            return arguments, inputs

        with decoder.register_forward_pre_hook(replace_inputs, with_kwargs=True):
            yield

    def before_layer(self, index: int, states: torch.Tensor) -> torch.Tensor:
        """Add the features that Qwen3-VL's decoder adds between its first layers."""
        if not 0 < index < self._features.shape[1]:
            return states
        added = upload(self._features[:, index], states.device).to(states.dtype)
        return states.index_put((upload(self._is_image, states.device),), added, accumulate=True)

    def _first_inputs(self, decoder: Any, given: Inputs) -> Inputs:
        embedding = decoder.get_input_embeddings()
        device = embedding.weight.device
        ids = upload(self._ids.masked_fill(self._is_image, decoder.config.pad_token_id or 0), device)
        is_image = upload(self._is_image, device)
        embeddings = embedding(ids)
        first, *later = upload(self._features, device).to(embeddings.dtype).unbind(1)
        embeddings[is_image] = first

        inputs = {"input_ids": None, "inputs_embeds": embeddings}
        if later:
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": later}
        if getattr(decoder.config, "hidden_size_per_layer_input", 0):
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, None)
        if _sees_ahead(decoder.config):
            gemma: Any = inspect.getmodule(type(decoder))
            inputs["attention_mask"] = gemma.create_masks_for_vision_model(
                config=decoder.config,
                inputs_embeds=embeddings,
                attention_mask=upload(self._present, device),
                cache=given.get("cache"),
                position_ids=given.get("position_ids"),
                block_sequence_ids=gemma.get_block_sequence_ids_for_mask(is_image.long(), device),
            )
        return inputs

    def _positions(self) -> torch.Tensor:
        """Return each token's time, row and column, [3, rows, length]. An image takes its longer side's count."""
        return torch.stack(list(map(_row_positions, self._runs, self._present)), 1)


def _row_positions(runs: list[Run], present: torch.Tensor) -> torch.Tensor:
    positions = (present.cumsum(0) - 1).clamp(min=0).repeat(3, 1)
    for places, seen, tokens in runs:
        columns = seen.layout.columns
        grid = torch.stack([torch.zeros_like(tokens), tokens // columns, tokens % columns])
        positions[:, places] = int(positions[0, places.start]) + grid
        positions[:, places.stop :] += int(grid.max()) + 1 - len(tokens)
    return positions


def _sees_ahead(config: Any) -> bool:
    """Say whether an image's tokens attend to all of the image."""
    return bool(config.model_type == "gemma3_text" or getattr(config, "use_bidirectional_attention", "") == "vision")


def shown_in(sight: Sight | None, ids: torch.Tensor, present: torch.Tensor | None = None) -> Shown | None:
    return Shown(sight, ids, present) if sight and (ids < 0).any() else None
