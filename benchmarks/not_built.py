"""Measures two ideas that the engine does without, so that the decision can be checked. Prints JSON lines.

Neuron masks run in stock transformers: their loss rules them out before a kernel is worth writing.
"""

import argparse
from pathlib import Path

import torch
from decoding import FREE_WRITING, open_decoder, race
from runs import report
from transformers import AutoModelForCausalLM, AutoTokenizer

from trimtab.engine.decoding import Decoder
from trimtab.engine.speculative import STRONGEST, Drafter

ROWS = 2
PROMPT = 128
GENERATED = 128
KEPT_FOR = 16


def neuron_masks(model_name: str, text: str) -> None:
    """A mask keeps the neurons that fired most often over the last PROMPT tokens, and serves the next KEPT_FOR.

    It is given every neuron's true firing, which a real one would not know of those that it had masked.
    """

    def mask(module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        [values] = inputs
        fired = (values.abs() > values.abs().quantile(0.75, -1, keepdim=True)).float()
        kept = torch.ones_like(values)
        for start in range(PROMPT, PROMPT + GENERATED, KEPT_FOR):
            rank = fired[:, start - PROMPT : start].sum(1, keepdim=True).argsort().argsort()
            kept[:, start : start + KEPT_FOR] = rank >= share * values.shape[-1]
        return values * kept

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).requires_grad_(False)
    ids = AutoTokenizer.from_pretrained(model_name)(text[:10_000]).input_ids
    rows = torch.tensor(ids[: ROWS * (PROMPT + GENERATED)]).view(ROWS, -1)
    exact = model(rows).logits[:, PROMPT:].log_softmax(-1)
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(mask)
    for share in 0.1, 0.2, 0.3:
        actual = model(rows).logits[:, PROMPT:].log_softmax(-1)
        report(work="neuron masks", masked=share, kl=float((exact.exp() * (exact - actual)).sum(-1).mean()))


class SkippedLayers:
    """Drafts with the model itself, on the KV cache of the sequence that it drafts for."""

    is_free = False

    def __init__(self, skipping) -> None:
        self.engine = skipping.engine
        self.lossy = skipping.lossy
        self.cache = None

    def propose(self, tokens, sampler):
        return STRONGEST, self.guesses(tokens[-1], sampler)

    def guesses(self, token, sampler):
        start = len(self.cache)
        try:
            while True:
                [logits] = self.engine.logits(self.engine.feed_each({self.cache: [token]}, self.lossy))
                token = sampler.sample(logits, len(self.cache))
                yield token
        finally:  # when the drafter lets go of it
            self.cache.rewind(start)


class SelfDrafting(Decoder):
    def decode_speculatively(self, sequence, cache, drafter) -> None:
        drafter._proposer.cache = cache
        super().decode_speculatively(sequence, cache, drafter)


def self_drafts(file: Path) -> None:
    for rate in "25%", "50%":
        skipping, tokenizer = open_decoder(file, draft="off", skip_layers="calibrated", max_skip_rate=rate)
        drafting = SelfDrafting(skipping.engine, drafter=Drafter(SkippedLayers(skipping)))
        race(f"drafts with {rate} of layers skipped", drafting, tokenizer, FREE_WRITING[:1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="of Llama's family")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    args = parser.parse_args()
    self_drafts(args.gguf)
    neuron_masks(args.checkpoint, args.text.read_text())


if __name__ == "__main__":
    main()
