"""Keeps models' answers and the original's predictions between runs. A damaged entry is computed again."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from trimtab.data.rows import Row, digest
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Generator, Prediction, Predictor, Prompt
from trimtab.system.caches import cache_entry, locked_entry
from trimtab.system.partials import scratch_folder
from trimtab.system.progress import progress
from trimtab.system.terminal import note

FORMAT_VERSION = 1
MOST_CACHED_TOKENS = 65_536  # their states are held in memory together


class Completion(BaseModel):
    """One line of a file of answers."""

    format_version: Literal[1] = 1
    prompt: str  # the hash of its ids, and of any seed
    ids: list[int]
    stopped: bool

    def within(self, max_tokens: int) -> "Completion | None":
        """Return the answer that this limit would have given, or None if it would have gone further."""
        if len(self.ids) >= max_tokens:
            return Completion(prompt=self.prompt, ids=self.ids[:max_tokens], stopped=False)
        return self if self.stopped else None


def cached_answers(
    generator: Generator, prompts: Sequence[Prompt], label: str, activity: str = "Answering"
) -> list[Completion]:
    """Return each prompt's answer. Each is stored as it finishes, so a stopped run goes on where it was."""
    key = _hash(generator.identity)  # which may cache an export first
    with locked_entry("answers", key, f"Waiting for another run to answer with {label}") as file:
        known = dict[str, Completion]()

        def remember(new: Completion) -> None:
            old = known.get(new.prompt, new)
            known[new.prompt] = max(old, new, key=lambda stored: (stored.stopped, len(stored.ids)))

        def lookup(prompt: Prompt) -> Completion | None:
            found = known.get(_prompt_hash(prompt))
            return found and found.within(prompt.max_tokens)

        for line in file:
            with suppress(ValidationError):
                remember(Completion.model_validate_json(line))
        missing = [prompt for prompt in dict.fromkeys(prompts) if not lookup(prompt)]
        reused = len(set(prompts)) - len(missing)
        if reused:
            note(f"Reusing {reused:,} cached answers of {label}")
        finishing = progress(generator.generate(missing), f"{activity} with {label}", len(missing)) if missing else ()
        for prompt, ids, stopped in finishing:
            new = Completion(prompt=_prompt_hash(prompt), ids=ids, stopped=stopped)
            remember(new)
            file.write(b"\n" + new.model_dump_json().encode())  # a line that a kill tore off stays on its own
            file.flush()
        return list(filter(None, map(lookup, prompts)))


def cached_predictions(model: Predictor, rows: Sequence[Row], label: str, work: Path) -> Iterator[Prediction]:
    """Yield the model's predictions. Their final states are cached, since they are far smaller than the logits."""
    try:
        path = cache_entry("states", _hash([model.identity, digest(rows)]))
    except InputError:  # the gate needs no cache
        yield from model.predict(rows, label, work)
        return
    tokens = sum(sum(row.scored) for row in rows)
    states = None
    with suppress(OSError, SafetensorError, KeyError):
        states = load_file(path)["states"]
    if states is not None or tokens > MOST_CACHED_TOKENS:
        yield from model.predict(rows, label, work, states)
        return
    blocks = []
    for prediction in model.predict(rows, label, work):
        blocks.append(prediction.states)
        yield prediction
    tensors = {"states": np.concatenate(blocks)}
    metadata = {"format_version": str(FORMAT_VERSION)}
    with suppress(OSError, SafetensorError), scratch_folder(path) as folder:
        save_file(tensors, folder / path.name, metadata)
        (folder / path.name).replace(path)


def _prompt_hash(prompt: Prompt) -> str:
    return _hash(prompt.ids if prompt.seed is None else (prompt.ids, prompt.seed))


def _hash(value: object) -> str:
    return hashlib.sha256(repr((FORMAT_VERSION, value)).encode()).hexdigest()[:24]
