"""A checkpoint as the gate sees it."""

from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from trimtab.corpus.rows import Row
from trimtab.parity.predictor import BLOCK, Prediction
from trimtab.stream.batches import predicting_tokens
from trimtab.stream.devices import free_bytes
from trimtab.stream.model import Head, Stream
from trimtab.terminal import progress

GENERATION_BATCH = 8
HEADROOM = 1.5  # loading a model and caching its keys take more than its weights


class StreamPredictor:
    def __init__(self, stream: Stream, label: str) -> None:
        self.stream, self.label = stream, label

    def predict(self, rows: Sequence[Row]) -> Iterator[Prediction]:
        states = self.stream.final_states(rows, f"Scoring the {self.label}")
        yield from predictions(self.stream.load_head(), states, rows)

    def fits_in_memory(self) -> bool:
        stream = self.stream
        return stream.checkpoint.parameters * stream.dtype.itemsize * HEADROOM < free_bytes(stream.device)

    def generate(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: set[int]) -> list[list[int]]:
        """Greedy answers from the stock model, loaded whole. An answer that stopped ends with its stop token."""
        device = self.stream.device
        model = AutoModelForCausalLM.from_pretrained(self.stream.checkpoint.source.folder, dtype=self.stream.dtype)
        # The model's own config could add sampling, or a penalty that hides loops.
        model.generation_config = GenerationConfig(eos_token_id=sorted(stop_ids) or None, pad_token_id=0)
        model.to(device)
        answers = []
        for start in progress(range(0, len(prompts), GENERATION_BATCH), f"Generating with the {self.label}"):
            batch = prompts[start : start + GENERATION_BATCH]
            length = max(map(len, batch))
            ids = torch.tensor([[-1] * (length - len(prompt)) + list(prompt) for prompt in batch], device=device)
            output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=limit)
            for answer in output[:, length:].tolist():
                answers.append(answer[: next((n + 1 for n, token in enumerate(answer) if token in stop_ids), limit)])
        return answers


def predictions(head: Head, states: torch.Tensor, rows: Sequence[Row]) -> Iterator[Prediction]:
    """What the last layer's states predict at the rows' scored tokens."""
    states = states[predicting_tokens(rows, states.device)]
    for block in states.split(BLOCK):
        yield Prediction(head(block).log_softmax(-1).cpu().numpy(), block.float().cpu().numpy())
