"""The pointer head: p = softmax((Wk h[option] + bk) . (Wq h[decide] + bq) / (sqrt(width) T))."""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt
from safetensors import SafetensorError
from safetensors.numpy import load, save

from trimtab.decider.layout import KEV_PAD, KEV_TOKENS, DecisionRow, Delimiters
from trimtab.decider.parity import RowOutcome
from trimtab.decider.schema import Probabilities
from trimtab.errors import InputError, reason
from trimtab.models.shards import read_headers
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.manifests import parse_manifest, read_manifest
from trimtab.text.tokenizer import Tokenizer

HEAD = "head.safetensors"  # and its settings beside it, with the suffix .json
NAMES = ("q.weight", "q.bias", "k.weight", "k.bias")
# The head's keys in a GGUF.
SETTINGS_KEY = "trimtab.head.settings"
TENSORS_KEY = "trimtab.head.tensors"
MAKER = "trimtab decide train"
States = NDArray[np.float32]


class HeadSettings(BaseModel):
    """The contents of head.json. The names and the defaults are those in Kev's bundles."""

    format_version: Literal[1] = 1
    temperature: float = Field(gt=0, allow_inf_nan=False)
    delimiter_tokens: Delimiters[str] = KEV_TOKENS
    delimiter_token_ids: Delimiters[int] = Delimiters[int](
        state=248060, question=248061, option_start=248049, option_end=248050, decide=248062
    )
    pad_token_id: NonNegativeInt = 248044


@dataclass(frozen=True)
class Head:
    tensors: Mapping[str, States]
    settings: HeadSettings

    @classmethod
    def of(cls, name: object, tensors: Mapping[str, Any], settings: HeadSettings) -> Self:
        shapes = [tuple(tensors[key].shape) if key in tensors else () for key in NAMES]
        if len(shapes[0]) != 2 or 0 in shapes[0] or shapes != [shapes[0], shapes[0][:1]] * 2:
            raise InputError(f"{name} is not a pointer head, with {', '.join(NAMES)} of one size; restore it.")
        if not all(np.isfinite(tensors[key]).all() for key in NAMES):
            raise InputError(f"{name} has values that are not finite; restore it.")
        return cls({key: np.ascontiguousarray(tensors[key], np.float32) for key in NAMES}, settings)

    @classmethod
    def read(cls, path: Path) -> Self:
        reject_lfs_pointer(path)
        settings = read_manifest(path.with_suffix(".json"), HeadSettings, MAKER)
        head = cls.of(path, _tensors(path, path.read_bytes()), settings)
        read_headers(path)  # which refuses a tail of zeros
        return head

    @classmethod
    def from_metadata(cls, name: object, metadata: Mapping[str, Any]) -> Self:
        settings = parse_manifest(name, str(metadata[SETTINGS_KEY]), HeadSettings, MAKER)
        return cls.of(name, _tensors(name, str(metadata.get(TENSORS_KEY))), settings)

    @property
    def metadata(self) -> dict[str, str]:
        """Return the head as GGUF keys: llama.cpp refuses a tensor that it does not know, but passes over a key."""
        tensors = base64.b64encode(save(dict(self.tensors))).decode()
        return {SETTINGS_KEY: self.settings.model_dump_json(), TENSORS_KEY: tensors}

    @property
    def hidden(self) -> int:
        return self.tensors["q.weight"].shape[1]

    def write(self, folder: Path) -> None:
        (folder / HEAD).write_bytes(save(dict(self.tensors)))
        (folder / HEAD).with_suffix(".json").write_text(self.settings.model_dump_json(indent=2, ensure_ascii=True))

    def logits(self, row: DecisionRow, states: States) -> Probabilities:
        """Return [options], before the temperature. `states` ends with the row's last token, and may lack its first."""
        read = states[np.array([row.decide, *row.opts]) - len(row.ids)].astype(float)
        query = read[0] @ self.tensors["q.weight"].T + self.tensors["q.bias"]
        keys = read[1:] @ self.tensors["k.weight"].T + self.tensors["k.bias"]
        return keys @ query / math.sqrt(len(query))

    def outcome(self, row: DecisionRow, states: States) -> RowOutcome:
        with np.errstate(all="ignore"):  # what is not finite is the caller's to report
            probabilities = softmax(self.logits(row, states) / self.settings.temperature)
        return RowOutcome(
            key=row.key,
            probabilities=[probability if np.isfinite(probability) else None for probability in probabilities.tolist()],
            non_finite=int((~np.isfinite(states).all(1)).sum()),
            all_zero=int((~states.any(1)).sum()),
        )


def choose_delimiters(tokenizer: Tokenizer, size: int) -> HeadSettings:
    """Choose Kev's delimiters if the model has them, or else its spare special tokens, and then its rarest."""
    vocabulary = {text: number for text, number in tokenizer.vocabulary.items() if number < size}
    tokens = KEV_TOKENS.values
    if not vocabulary.keys() >= set(tokens):
        busy = set(tokenizer.named.values())
        template = tokenizer.chat_template or ""
        spare = [text for text in vocabulary if text not in busy and text not in template]
        spare.sort(key=lambda text: (text not in tokenizer.specials, -vocabulary[text]))
        tokens = [text for text in spare if vocabulary[text] not in tokenizer.stop_ids][: len(tokens)]
    ids = dict(zip(Delimiters.model_fields, map(vocabulary.__getitem__, tokens), strict=True))
    return HeadSettings(
        temperature=1,
        delimiter_tokens=Delimiters[str](**{role: tokenizer.decode([number]) for role, number in ids.items()}),
        delimiter_token_ids=Delimiters[int](**ids),
        pad_token_id=vocabulary.get(KEV_PAD, min(tokenizer.stop_ids, default=0)),
    )


def softmax(logits: Probabilities) -> Probabilities:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _tensors(name: object, content: bytes | str) -> dict[str, Any]:
    try:
        return load(content if isinstance(content, bytes) else base64.b64decode(content))
    except (SafetensorError, ValueError, KeyError) as error:
        raise InputError(f"The head in {name} is damaged, or not in float32 ({reason(error)}); restore it.") from None
