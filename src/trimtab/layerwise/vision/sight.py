"""Gives each image's tokens ids of their own, and those ids their features, which are cached."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from trimtab.data.images import Image
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.vision.layouts import Layout, Markers
from trimtab.layerwise.vision.tower import Tower
from trimtab.system.caches import cache_entry
from trimtab.system.partials import scratch_folder
from trimtab.system.private import FILE_MODE
from trimtab.system.progress import progress
from trimtab.text.images import ImageTexts, is_image_token
from trimtab.text.tokenizer import Tokenizer

MOST_TOKENS = 1 << 18  # of an image. A token's id is minus the sum of its place and a multiple of this
HASH_DIGITS = 11  # of that multiple, so that an id fits in 63 bits


class Seen(NamedTuple):
    image: Image
    layout: Layout
    hash: str  # of the image and of how it is seen


class Run(NamedTuple):
    """Tokens of one image that follow each other."""

    places: slice  # in the row
    seen: Seen
    tokens: torch.Tensor  # which of the image's they are


class Sight:
    """One is shared by the original and all that is compared with it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, device: torch.device) -> None:
        self._source = checkpoint.source
        self._tower = Tower(checkpoint, device)
        config = self._tower.config
        self._image_token: int = config.image_token_id
        ids = (self._image_token, getattr(config, "boi_token_id", None), getattr(config, "eoi_token_id", None))
        self._markers = Markers(*("" if token is None else tokenizer.decode([token]) for token in ids))
        self._by_key: dict[str, Seen] = {}
        self._by_number: dict[int, Seen] = {}

    def texts(self, images: Iterable[Image]) -> ImageTexts:
        placeholder = self._markers.start if self._tower.format.template_writes_start else self._markers.image
        return ImageTexts(placeholder, {image.key: self._seen(image).layout.text for image in images})

    def numbered(self, ids: Sequence[int], images: Iterable[Image]) -> list[int]:
        own = (
            -(_number(seen) * MOST_TOKENS + place)
            for seen in map(self._seen, images)
            for place in range(seen.layout.text.count(self._markers.image))
        )
        return [next(own) if token == self._image_token else token for token in ids]

    def runs(self, ids: Sequence[int]) -> Iterator[Run]:
        start = 0
        for number, group in itertools.groupby(ids, lambda token: is_image_token(token) and -token // MOST_TOKENS):
            tokens = list(group)
            if number:
                yield Run(
                    slice(start, start + len(tokens)), self._by_number[number], -torch.tensor(tokens) % MOST_TOKENS
                )
            start += len(tokens)

    def look_at(self, sequences: Iterable[Sequence[int]]) -> None:
        """Run the tower on those images that are not cached, so that the wait shows as its own."""
        shown = {run.seen for ids in sequences for run in self.runs(ids)}
        new = [seen for seen in shown if not cache_entry("images", seen.hash).exists()]
        for seen in progress(new, "Looking at images") if new else ():
            self.features(seen)

    def features(self, seen: Seen) -> torch.Tensor:
        path = cache_entry("images", seen.hash)
        if path.exists():
            return load_file(path)["features"]
        features = self._tower.features(seen.image)
        with scratch_folder(path) as work:
            save_file({"features": features}, work / path.name)
            (work / path.name).chmod(FILE_MODE)
            (work / path.name).replace(path)
        return features

    def _seen(self, image: Image) -> Seen:
        if image.key not in self._by_key:
            layout = self._tower.format.lay_out(self._tower.pixels(image), self._markers, self._tower.config)
            seen = Seen(image, layout, hashlib.sha256(f"{self._identity}{image.key}".encode()).hexdigest())
            self._by_key[image.key] = seen
            self._by_number[_number(seen)] = seen
        return self._by_key[image.key]

    @cached_property
    def _identity(self) -> str:
        return repr((self._source.identity, self._source.config, self._tower.processor.to_json_string()))


def _number(seen: Seen) -> int:
    return 1 + int(seen.hash[:HASH_DIGITS], 16)
