"""A checkpoint as the gate sees it: scored layer by layer, and answering in transformers if it has to."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from trimtab.data.rows import Row, RowMaker, digest
from trimtab.errors import InputError
from trimtab.evaluate.predictor import BLOCK, Floats, Generator, Prediction, Prompt
from trimtab.formats.safetensors.reader import VISION
from trimtab.formats.safetensors.skeleton import decoder_of
from trimtab.formats.safetensors.transfers import download
from trimtab.formats.safetensors.whole_model import load_whole_model
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import free_bytes
from trimtab.layerwise.footprint import Footprint
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import Model
from trimtab.layerwise.model import Pass
from trimtab.layerwise.outer import Head
from trimtab.layerwise.streamed import streamed_model
from trimtab.layerwise.vision.showing import shown_in
from trimtab.models.provenance import seen_records
from trimtab.system.terminal import note
from trimtab.text.chat import BaseTokenizer

MOST_SEQUENCES = {"cpu": 16, "cuda": 256}  # answered together
SEQUENCES_SHARE = 1 / 2  # of a GPU's memory that the weights leave
HEADROOM = 1.5  # loading a model and caching its keys take more than its weights


class TransformersGenerator:
    """Answers with transformers, which loads the model whole. On a GPU, one that cannot be is streamed instead."""

    def __init__(self, model: Model, tokenizer: BaseTokenizer | None = None) -> None:
        tokenizer = tokenizer or model.tokenizer
        self._stop_ids = tokenizer.stop_ids
        self._suppressed = tokenizer.generation_defaults.suppress_tokens
        self._model = model
        self.precision = f"{str(model.layerwise.dtype).removeprefix('torch.')} in transformers"
        self.context: int = model.checkpoint.context

    @property
    def identity(self) -> str:
        return repr((_identity(self._model), sorted(self._stop_ids), *self._suppressed))

    def check(self) -> None:
        obstacle = self._obstacle_to_loading()
        if obstacle and self._model.device.type == "cpu":
            raise InputError(f"{self._model.checkpoint.source.name} would have to answer in transformers, {obstacle}.")

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int], bool]]:
        self.check()
        stop_ids = self._stop_ids
        if self._model.sight:
            self._model.sight.look_at(prompt.ids for prompt in prompts)
        hf_model = self._load()
        # The model's own config could add sampling, or a penalty that hides loops.
        hf_model.generation_config = GenerationConfig(
            eos_token_id=sorted(stop_ids) or None, pad_token_id=0, suppress_tokens=self._suppressed or None
        )
        ordered = sorted(prompts, key=lambda prompt: (_kind(prompt), len(prompt.ids)))
        sequences = self._sequences(max((len(prompt.ids) + prompt.max_tokens for prompt in prompts), default=1))
        for _, group in itertools.groupby(ordered, _kind):
            while batch := list(itertools.islice(group, sequences)):
                for prompt, padded in zip(batch, _answers(hf_model, batch, self._model), strict=True):
                    answer = list(itertools.takewhile(lambda token: token not in stop_ids, padded))
                    yield prompt, answer, len(answer) < len(padded)

    def decode_speed(self) -> None:
        return None

    def _obstacle_to_loading(self) -> str | None:
        checkpoint = self._model.checkpoint
        if checkpoint.quantization.method:
            return "which needs kernels of their own for quantized weights; use its 16-bit checkpoint, or a GPU"
        if checkpoint.parameters * self._model.layerwise.dtype.itemsize * HEADROOM > free_bytes(self._model.device):
            return "which loads it whole, and there is not enough memory; use a GPU, or a machine with more"
        return None

    def _load(self) -> Any:
        layerwise = self._model.layerwise
        name = layerwise.checkpoint.source.public_name
        if self._obstacle_to_loading():
            note(f"{name} answers in transformers, a layer at a time.")
            return streamed_model(layerwise)
        note(f"{name} answers in transformers, and not on the engine.")
        return load_whole_model(layerwise.checkpoint, layerwise.dtype).to(layerwise.device)

    def _sequences(self, length: int) -> int:
        """Return how many sequences of this length are answered together."""
        device = self._model.device
        if device.type == "cpu":
            return MOST_SEQUENCES["cpu"]
        each = length * Footprint.of(self._model.checkpoint).generating_bytes_per_token
        return max(1, min(int(SEQUENCES_SHARE * free_bytes(device) / each), MOST_SEQUENCES["cuda"]))


def _kind(prompt: Prompt) -> tuple[int, bool]:
    """Return what the prompts of a batch must have in common."""
    return prompt.max_tokens, prompt.seed is None


def _answers(hf_model: Any, batch: Sequence[Prompt], model: Model) -> list[list[int]]:
    """Return padded answers. A batch is sampled from one seed, which is that of its longest prompt, the last."""
    device = model.device
    longest, max_tokens, seed = batch[-1]
    paddings = [len(longest) - len(prompt.ids) for prompt in batch]
    ids = torch.tensor([(0,) * padding + prompt.ids for padding, prompt in zip(paddings, batch, strict=True)])
    present = torch.arange(len(longest)) >= torch.tensor(paddings)[:, None]
    inputs = {"input_ids": ids.clamp(min=0).to(device), "attention_mask": present.long().to(device)}
    shown = shown_in(model.sight, ids, present)
    with shown.to(decoder_of(hf_model)) if shown else nullcontext():
        if seed is None:
            output = hf_model.generate(**inputs, max_new_tokens=max_tokens)
        else:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(seed)
                output = hf_model.generate(**inputs, max_new_tokens=max_tokens, do_sample=True, top_k=0)
    answers: list[list[int]] = output[:, len(longest) :].tolist()
    return answers


class CheckpointPredictor:
    def __init__(self, model: Model, choose_generator: Callable[[], Generator], name: str = "") -> None:
        self.model = model
        self._choose_generator = choose_generator
        source = model.checkpoint.source
        self.name = name or source.public_name
        self.seen = seen_records(source)
        self.context: int = model.checkpoint.context
        self.counts_tower = True  # in its bytes. It does not beside a GGUF, whose tower is a file of its own

    @property
    def bytes(self) -> int:
        checkpoint = self.model.checkpoint
        tower = [] if self.counts_tower else filter(VISION.search, checkpoint.outer)
        return checkpoint.source.given_bytes - sum(checkpoint.outer[name].nbytes for name in tower)

    @property
    def parameters(self) -> int:
        return self.model.checkpoint.parameters

    @property
    def tokens(self) -> list[str]:
        return self.model.tokenizer.tokens

    @property
    def row_maker(self) -> RowMaker:
        return self.model.row_maker

    @property
    def identity(self) -> str:
        return _identity(self.model)

    @cached_property
    def generator(self) -> Generator:
        return self._choose_generator()

    def predict(
        self, rows: Sequence[Row], label: str, work: Path, states: Floats | None = None
    ) -> Iterator[Prediction]:
        layerwise = self.model.layerwise
        if states is None:
            forward = layerwise.over(rows)
            name = f"{label}-{digest(rows)[:12]}"
            final = forward.final_states(Journal(work, together=False), name, f"Scoring {label}")
            yield from predictions(layerwise.load_head(), scored_blocks(forward, final))
        else:
            blocks = torch.from_numpy(states).to(layerwise.device).split(layerwise.head_tokens)
            yield from predictions(layerwise.load_head(), blocks)


def _identity(model: Model) -> str:
    source = model.checkpoint.source
    libraries = (version("torch"), version("transformers"))
    return repr((source.fingerprint, source.stamp, source.config, model.layerwise.dtype, model.device.type, libraries))


def predictions(head: Head, blocks: Iterable[torch.Tensor]) -> Iterator[Prediction]:
    """Yield what blocks of the last layer's states, [tokens, hidden], predict, `BLOCK` tokens at a time."""
    for block in blocks:
        log_probs, states = map(torch.Tensor.numpy, download(head(block).log_softmax(-1), block.float()))
        for start in range(0, len(block), BLOCK):
            yield Prediction(log_probs[start : start + BLOCK], states[start : start + BLOCK])


def scored_blocks(forward: Pass, states: ChunkedTensor) -> Iterator[torch.Tensor]:
    """Yield the states whose predictions are scored, as many at a time as the head takes, whatever the chunks."""
    left: list[torch.Tensor] = []
    for chunk, whole in zip(forward.chunks, states, strict=True):
        *full, last = torch.cat([*left, whole[chunk.predicting]]).split(forward.layerwise.head_tokens)
        yield from full
        left = [last]
    yield from filter(len, left)
