"""A checkpoint as the gate sees it."""

from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from trimtab.data.rows import Row
from trimtab.evaluate.predictor import BLOCK, Prediction
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import free_bytes
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel, Pass
from trimtab.layerwise.outer import Head
from trimtab.terminal import progress

GENERATION_BATCH = 8
HEADROOM = 1.5  # loading a model and caching its keys take more than its weights


class LayerwisePredictor:
    def __init__(self, layerwise: LayerwiseModel, label: str, journal: Journal) -> None:
        self.layerwise, self.label, self.journal = layerwise, label, journal

    def predict(self, rows: Sequence[Row]) -> Iterator[Prediction]:
        forward = self.layerwise.over(rows)
        states = forward.final_states(self.journal, self.label, f"Scoring the {self.label}")
        yield from predictions(self.layerwise.load_head(), forward, states)

    def why_not_generate(self) -> str | None:
        checkpoint, layerwise = self.layerwise.checkpoint, self.layerwise
        if checkpoint.quantization.method:
            return "transformers needs kernels of their own for quantized ones"
        if checkpoint.parameters * layerwise.dtype.itemsize * HEADROOM > free_bytes(layerwise.device):
            return "there is not enough memory for that"
        return None

    def generate(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: set[int]) -> list[list[int]]:
        """Answer greedily with the stock model, loaded whole. An answer that stopped ends with its stop token."""
        device = self.layerwise.device
        disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(
            self.layerwise.checkpoint.source.folder, dtype=self.layerwise.dtype
        )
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


def predictions(head: Head, forward: Pass, states: ChunkedTensor) -> Iterator[Prediction]:
    """Yield what the last layer's states predict at the rows' scored tokens."""
    for block in scored_blocks(forward, states):
        yield Prediction(head(block).log_softmax(-1).cpu().numpy(), block.float().cpu().numpy())


def scored_blocks(forward: Pass, states: ChunkedTensor) -> Iterator[torch.Tensor]:
    """Yield the states whose predictions are scored, `BLOCK` at a time whatever the chunks."""
    left: list[torch.Tensor] = []
    for chunk, whole in zip(forward.chunks, states, strict=True):
        *full, last = torch.cat([*left, whole[chunk.predicting]]).split(BLOCK)
        yield from full
        left = [last]
    yield from filter(len, left)
