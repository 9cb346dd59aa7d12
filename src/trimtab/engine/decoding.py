"""The steps of generation. A sequence's tokens never depend on speculative decoding, or on the rest of its batch."""

import time
from dataclasses import dataclass

from trimtab.engine.kv_cache import UNDOABLE, KVCache
from trimtab.engine.lossy import LossyThresholds
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.sequence import Sequence
from trimtab.engine.speculative import Drafter


@dataclass(frozen=True)
class Decoder:
    """An engine, and how it decodes. Between steps, a sequence's KV cache holds all of it but its last token."""

    engine: Engine
    lossy: LossyThresholds | None = None
    drafter: Drafter | None = None

    @property
    def lossy_config(self) -> LossyConfig | None:
        return self.lossy.config if self.lossy else None

    def prefill(self, sequence: Sequence, cache: KVCache, chunk: int) -> None:
        """Run up to `chunk` more tokens of the prompt, always exactly. After its last, sample the first token.

        A later prompt is likely to leave this one where this left another, or just before its end, since a template
        may drop how it opened the answer. So a recurrent state gets a checkpoint at both.
        """
        started = time.perf_counter()
        prompt = sequence.request.prompt_ids
        if len(cache) == cache.branch > 0:
            cache.checkpoint()
        stop = min(len(cache) + chunk, cache.branch if len(cache) < cache.branch else len(prompt))
        states = self.engine.feed_each({cache: prompt[len(cache) : stop]}, undoable=UNDOABLE)
        if sequence.scores_prompt:
            sequence.score_prompt(self.engine.logits(states))
        if len(cache) == len(prompt):
            cache.checkpoint()
        if len(cache) == len(prompt) and not sequence.has_ended:
            sequence.sample(self.engine.logits(states[-1:])[0])
        sequence.prefill_seconds += time.perf_counter() - started

    def decode_batch(self, batch: dict[Sequence, KVCache]) -> None:
        """Add a token to each sequence. They already share the reading of the weights, so drafts would gain little."""
        started = time.perf_counter()
        states = self.engine.feed_each(
            {cache: sequence.output.token_ids[-1:] for sequence, cache in batch.items()}, self.lossy
        )
        for sequence, logits in zip(batch, self.engine.logits(states, self.lossy), strict=True):
            sequence.sample(logits)
            sequence.decode_seconds += time.perf_counter() - started

    def decode_speculatively(self, sequence: Sequence, cache: KVCache, drafter: Drafter) -> None:
        """Add the model's own tokens, up to the first that differs from a draft, or one past the draft's end."""
        started = time.perf_counter()
        engine = self.engine
        ids = sequence.output.token_ids
        before = len(ids)
        length = len(cache)
        draft = drafter.draft([*cache.tokens, ids[-1]], sequence.request.sampler, engine.context - length - 1)
        states = engine.feed_each({cache: [ids[-1], *draft]}, self.lossy, undoable=len(draft))
        for logits in engine.logits(states, self.lossy):
            sequence.sample(logits)
            if sequence.has_ended or ids[before:] != draft[: len(ids) - before]:
                break
        sampled = ids[before:]
        seconds = time.perf_counter() - started
        cache.rewind(length + max(len(sampled), 1))  # a failure samples nothing
        drafter.learn(sampled, seconds)
        sequence.drafted_tokens += len(draft)
        sequence.accepted_tokens += sum(token == guess for token, guess in zip(sampled, draft, strict=False))
        sequence.decode_seconds += seconds
