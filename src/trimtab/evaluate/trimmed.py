"""Compares a model whose vocabulary was trimmed with its original, in the original's tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from trimtab.data.rows import Row, RowMaker, total_length, windows
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Floats, Generator, Prediction, Predictor, Prompt
from trimtab.text.images import is_image_token
from trimtab.text.pieces import SPACE

DROPPED = math.log(1e-9)  # the log-probability at which a dropped token is charged
LEAST_SHARED = 0.99  # of the original's tokens. Converters drop those for images, which come last


class Trimming(BaseModel):
    original: int
    kept: int
    growth: float  # the share by which the held-out text has more tokens
    general_growth: float  # and the general sample

    def describe(self) -> str:
        return (
            f"The vocabulary keeps {self.kept:,} of {self.original:,} tokens, and the KL includes the probability of "
            f"the rest. Held-out text becomes {self.growth:.1%} longer, and general text {self.general_growth:.1%}."
        )


def original_ids(original: Predictor, model: Predictor) -> list[int] | None:
    """Return the original's id for each of the model's tokens, if those are some of the original's, in their order."""
    ours = [token.replace(" ", SPACE) for token in original.tokens]
    theirs = [token.replace(" ", SPACE) for token in model.tokens]
    remaining = iter(enumerate(ours))
    ids = [next((number for number, own in remaining if own == token), -1) for token in theirs]
    return None if -1 in ids else ids


class Trimmed:
    """Reads a dropped token as the model's own tokenizer spells it, and predicts it with almost no probability."""

    def __init__(self, model: Predictor, original: Predictor, ids: list[int]) -> None:
        self._model = model
        self._original = original
        self.ids = ids
        self.name = model.name
        self.context = model.context
        self.seen = model.seen
        self.bytes = model.bytes
        self.parameters = model.parameters
        self.tokens = original.tokens
        self.identity = repr((model.identity, ids))
        self._own = {old: new for new, old in enumerate(ids)}
        self._tokenizers = original.row_maker.tokenizer, model.row_maker.tokenizer
        self._width = max(len(self.tokens), original.row_maker.vocabulary)
        self._spell = cache(self._spell_once)

    @property
    def row_maker(self) -> RowMaker:
        return self._original.row_maker

    @cached_property
    def generator(self) -> Generator:
        return _Respelling(self._model.generator, self)

    def respell(self, ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(piece for token in ids for piece in self._spell(token))

    def respell_row(self, row: Row) -> Row:
        """Return the row in the model's tokens. Of a scored token's pieces, the first is scored."""
        pairs = zip(map(self._spell, row.ids), row.scored, strict=True)
        scored = tuple(flag and not place for pieces, flag in pairs for place in range(len(pieces)))
        return replace(row, ids=self.respell(row.ids), scored=scored)

    def trimming(self, rows: Sequence[Row], general: Sequence[Row]) -> Trimming:
        ours = sum(len(self.respell(row.ids)) for row in rows) / total_length(rows)
        other = sum(len(self.respell(row.ids)) for row in general) / total_length(general)
        return Trimming(original=len(self.tokens), kept=len(self.ids), growth=ours - 1, general_growth=other - 1)

    def predict(
        self, rows: Sequence[Row], label: str, work: Path, states: Floats | None = None
    ) -> Iterator[Prediction]:
        respelled = []
        for row in map(self.respell_row, rows):
            parts = windows(row.ids, list(row.scored), self.context)  # it may have outgrown the context
            respelled += [replace(row, ids=ids, scored=flags) for ids, flags in parts]
        for own in self._model.predict(respelled, label, work, states):
            log_probs = np.full((len(own.log_probs), self._width), DROPPED, np.float32)
            log_probs[:, self.ids[: own.log_probs.shape[1]]] = own.log_probs[:, : len(self.ids)]
            yield Prediction(log_probs, own.states)

    def _spell_once(self, token: int) -> list[int]:
        if is_image_token(token):
            return [token]
        if token in self._own:
            return [self._own[token]]
        spelled = self._tokenizers[0].spell(token)
        try:
            return self._tokenizers[1].encode_answer(spelled.decode())
        except UnicodeDecodeError:  # it is part of a character
            return [self._bytes[bytes([byte])] for byte in spelled]

    @cached_property
    def _bytes(self) -> dict[bytes, int]:
        return {self._tokenizers[0].spell(old): new for old, new in self._own.items()}


class _Respelling:
    def __init__(self, generator: Generator, model: Trimmed) -> None:
        self._generator = generator
        self._model = model
        self.precision = generator.precision
        self.context = generator.context
        self.check = generator.check
        self.decode_speed = generator.decode_speed

    @property
    def identity(self) -> str:
        return repr((self._generator.identity, self._model.ids))

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int], bool]]:
        asked = dict[Prompt, list[Prompt]]()
        for prompt in prompts:
            ids = self._model.respell(prompt.ids)
            room = self.context - len(ids)
            if room > 0:
                asked.setdefault(Prompt(ids, min(prompt.max_tokens, room), prompt.seed), []).append(prompt)
            else:
                yield prompt, [], True
        for own, answer, stopped in self._generator.generate(list(asked)) if asked else ():
            for prompt in asked[own]:  # a full context ends an answer for good
                yield (
                    prompt,
                    [self._model.ids[token] for token in answer],
                    stopped or own.max_tokens < prompt.max_tokens,
                )


def comparable(original: Predictor, other: Predictor) -> Predictor:
    """Return the other model as one with the original's tokens, or refuse it."""
    ours = [token.replace(" ", SPACE) for token in original.tokens]
    theirs = [token.replace(" ", SPACE) for token in other.tokens]
    pairs = [pair for pair in zip(ours, theirs, strict=False) if all(pair)]
    if len(pairs) >= LEAST_SHARED * sum(map(bool, ours)) and all(first == two for first, two in pairs):
        return other
    ids = original_ids(original, other)
    if ids:
        return Trimmed(other, original, ids)
    raise InputError(
        f"{other.name} and {original.name} have different vocabularies, so their predictions cannot be compared; "
        "name a model that was made from the original."
    )
