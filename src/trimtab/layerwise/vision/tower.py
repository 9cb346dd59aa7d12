"""Runs a checkpoint's image processor and its vision tower, in transformers."""

import inspect
from functools import cached_property
from typing import Any

import PIL.Image
import PIL.ImageOps
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from trimtab.data.images import Image
from trimtab.errors import InputError, reason
from trimtab.formats.safetensors.reader import VISION, Checkpoint
from trimtab.formats.safetensors.skeleton import TransformersNames, compute_buffers, parse_config
from trimtab.layerwise.devices import compute_dtype
from trimtab.layerwise.vision.layouts import Pixels, image_format

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
TEXT_ALONE = "give chats of text alone"


class Tower:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        """Refuse a model whose images cannot be read here. The weights are loaded when an image needs them."""
        source = checkpoint.source
        self._checkpoint = checkpoint
        self._device = device
        self.config = parse_config(source.config)
        found = image_format(self.config)
        if not found:
            raise InputError(f"Images are not read for the type {self.config.model_type!r}; {TEXT_ALONE}.")
        self.format = found
        try:
            self.processor = AutoImageProcessor.from_pretrained(source.folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"{source.name}'s image processor does not load ({reason(error)}); {TEXT_ALONE}."
            ) from None

    def pixels(self, image: Image) -> Pixels:
        try:
            with PIL.Image.open(image.file(), formats=FORMATS) as opened:
                upright = PIL.ImageOps.exif_transpose(opened).convert("RGB")  # dropping any alpha, as llama.cpp does
                return dict(self.processor([[upright]], return_tensors="pt", **self.format.processor_options))
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            problem = "it is not a picture" if isinstance(error, PIL.UnidentifiedImageError) else reason(error)
            raise InputError(f"an image cannot be read ({problem}); save it as PNG or JPEG.") from None

    @torch.no_grad()
    def features(self, image: Image) -> torch.Tensor:
        """Return [tokens, 1 + deepstack layers, hidden]: the embeddings, and what is added after the first layers."""
        encode = self._model.get_image_features
        wanted = inspect.signature(encode).parameters
        inputs = {name: value.to(self._device) for name, value in self.pixels(image).items() if name in wanted}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        output = encode(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([torch.cat([tile.flatten(0, -2) for tile in level]) for level in levels], 1).cpu()

    @property
    def _dtype(self) -> torch.dtype:
        return compute_dtype(self._device, self._checkpoint.dtype)

    @cached_property
    def _model(self) -> Any:
        """The whole model, of which only the tower has weights."""
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(self.config, dtype=self._dtype).eval()
        rename = TransformersNames(model)
        stored = {rename(weight.name): weight for weight in self._checkpoint.vision_weights}
        names = list(filter(VISION.search, model.state_dict()))
        missing = sorted(set(names) - stored.keys())
        if missing:
            raise InputError(f"{self._checkpoint.source.name} lacks {missing[0]}; restore it, or {TEXT_ALONE}.")
        for path, module in model.base_model.named_children():
            if VISION.search(f"{path}."):
                compute_buffers(module, module if hasattr(module, "_init_weights") else model, self._device)
        weights = {name: stored[name].decode(self._dtype, self._device) for name in names}
        model.load_state_dict(weights, strict=False, assign=True)  # last, since computing buffers resets weights
        return model.base_model
