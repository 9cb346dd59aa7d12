"""Drops tokens from a BPE tokenizer's files. Those that stay keep their order, and still spell any text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.text.pieces import BYTE_TOKEN, SPACE
from trimtab.text.tokenizer import Tokenizer

ID_KEYS = re.compile(r"_token_(ids?|index)$|suppress_tokens$|^ids$|^pad_id$|^bad_words_ids$")
SECOND_COPIES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")  # of what tokenizer.json holds


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = checkpoint.source
        self.rows = int(checkpoint.config.vocab_size)
        self.tokenizer = Tokenizer(self._source)
        self._description = self._source.read_json("tokenizer.json")
        model = self._description["model"]
        self._ids = self.tokenizer.vocabulary
        if (
            model.get("type", "BPE") != "BPE"
            or model.get("continuing_subword_prefix")
            or model.get("end_of_word_suffix")
        ):
            raise InputError(f"--vocabulary: {self._source.name}'s tokenizer is not plain BPE; leave the flag out.")
        self._merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        self._texts = {number: text for text, number in self._ids.items() if number < self.rows}

        def spells_bytes(text: str) -> bool:
            return bool(BYTE_TOKEN.fullmatch(text) or text == SPACE) if model.get("byte_fallback") else len(text) == 1

        self._needed = np.zeros(self.rows)
        named: set[int | None] = {*self.tokenizer.added, *self.tokenizer.stop_ids}
        named |= {self._ids.get(text) for text in (*self.tokenizer.named.values(), model.get("unk_token"))}
        named |= {self._ids["".join(merge)] for merge in self._merges[:1]}  # llama.cpp refuses an empty list of merges
        for number, text in self._texts.items():
            self._needed[number] = np.inf if number in named or spells_bytes(text) else 0
        self.most = len(self._texts)
        self.fewest = int(np.isinf(self._with_parts(self._needed)).sum())

    def ranked(self, scores: NDArray[np.float64]) -> list[int]:
        """Return the ids, the best first. Every start of the list that has `fewest` or more is a whole vocabulary."""
        scores = self._with_parts(scores + self._needed)
        return sorted(self._texts, key=lambda number: (-scores[number], len(self._texts[number]), number))

    def files(self, kept: Sequence[int], config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the JSON files, by name, of a model that has the `kept` rows, and otherwise this config."""
        rowless = sorted(number for number in self._ids.values() if number >= self.rows)  # such as tokens for images
        new = {old: number for number, old in enumerate([*kept, *rowless])}
        texts = {text for text, number in self._ids.items() if number in new}
        source = self._source
        description = self._description
        model = self._description["model"]
        model = model | {
            "vocab": {text: new[number] for text, number in model["vocab"].items() if number in new},
            "merges": [
                written
                for written, (left, right) in zip(model["merges"], self._merges, strict=True)
                if {left, right, left + right} <= texts
            ],
        }
        added = [token | {"id": new[token["id"]]} for token in description.get("added_tokens", [])]
        settings = source.read_json("tokenizer_config.json")
        by_id = settings.get("added_tokens_decoder")
        if by_id:
            settings["added_tokens_decoder"] = {
                str(new[int(old)]): token for old, token in by_id.items() if int(old) in new
            }
        ids = dict.fromkeys(range(self.rows)) | new
        return {
            "tokenizer.json": _renumbered(description | {"model": None}, ids) | {"model": model, "added_tokens": added},
            "tokenizer_config.json": settings,
            "config.json": _renumbered(config, ids),
            "generation_config.json": _renumbered(source.read_json("generation_config.json"), ids),
        }

    def _with_parts(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """Raise each token's score to that of the best token that is merged from it."""
        raised = scores.tolist()
        for left, right in sorted(self._merges, key=lambda pair: -len(pair[0] + pair[1])):
            for part in self._ids[left], self._ids[right]:
                raised[part] = max(raised[part], raised[self._ids[left + right]])
        return np.array(raised)


def _renumbered(value: Any, new: Mapping[int, int | None], holds_ids: bool = False) -> Any:
    """Return JSON with new numbers under every key that holds ids. What names a dropped token goes."""
    if isinstance(value, Mapping):
        return {key: _renumbered(item, new, bool(ID_KEYS.search(key))) for key, item in value.items()}
    if isinstance(value, list):
        items = [_renumbered(item, new, holds_ids) for item in value]
        if not holds_ids:
            return items
        # A list inside is one phrase, which cannot be written once a token of it has gone.
        return [
            item for item, old in zip(items, value, strict=True) if item is not None and np.shape(item) == np.shape(old)
        ]
    return new.get(value, value) if holds_ids and type(value) is int else value
