"""Continuous batching (Orca: Yu et al., 2022): the one way from a `GenerationRequest` to its tokens.

Each step prefills a chunk of one prompt, in turns, and decodes a token for each sequence that is past its prompt. A
slot is a KV cache. It outlives its sequence, so that a later prompt can reuse the prefix that they share. That shows in
`cached_tokens` and in the time taken, so only prompts of one `cache_scope` share. Nothing here starts a thread.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse

from trimtab.engine.confidence import ConfidenceRule
from trimtab.engine.decoding import Decoder
from trimtab.engine.grammar import Grammars
from trimtab.engine.kv_cache import KVCache
from trimtab.engine.request import GenerationRequest, LogitsProcessor
from trimtab.engine.sequence import Sequence
from trimtab.engine.speculative import Drafter
from trimtab.text.chat import BaseTokenizer


class Scheduler:
    def __init__(
        self,
        decoder: Decoder,
        vocabulary: BaseTokenizer,
        slots: int = 1,
        prefill_chunk: int | None = None,
        keeps_states: bool = False,
    ) -> None:
        """Run up to `slots` sequences at once. A step prefills `prefill_chunk` tokens, or by default a whole prompt."""
        self.decoder = decoder
        self.engine = decoder.engine
        self.vocabulary = vocabulary
        self.waiting: list[Sequence] = []
        self.running: dict[Sequence, KVCache] = {}
        self._prefill_chunk = prefill_chunk or self.engine.context
        self._steps = 0
        self._last_used = {self.engine.new_cache(keeps_states): 0 for _ in range(slots)}  # each slot's latest step
        self._scopes: dict[KVCache | Drafter, object] = {}  # of the latest sequence that each has served
        self._grammars = Grammars(vocabulary, self.engine.hparams.vocabulary)

    def new_sequence(
        self, request: GenerationRequest, top_logprobs: int | None = None, rule: ConfidenceRule | None = None
    ) -> Sequence:
        """Return a sequence that can join `waiting`, or raise if the request cannot be run. Any thread may call it."""
        self.engine.check_room(len(request.prompt_ids))
        output = request.detokenizer(self.vocabulary, self.engine.context)
        return Sequence(request, LogitsProcessor(request, self._grammars), output, top_logprobs, rule)

    def generate(self, requests: Iterable[GenerationRequest]) -> Iterator[Sequence]:
        """Run the requests together, and yield their finished sequences in the same order."""
        sequences = list(map(self.new_sequence, requests))
        with self._submitted(sequences):
            for sequence in sequences:
                self._run_until_finished(sequence, lambda text: None)
                yield sequence

    def stream(self, sequence: Sequence, on_text: Callable[[str], object]) -> None:
        """Run one sequence to its end, and pass on its text as it settles. An interruption leaves it readable."""
        with self._submitted([sequence]):
            self._run_until_finished(sequence, on_text)

    def reset_prefix_cache(self) -> None:
        for cache in self._free_slots():
            cache.rewind(0)

    def step(self) -> list[Sequence]:
        """Advance the running sequences, and return all that changed. A failure becomes their `error`."""
        self._steps += 1
        aborted = [sequence for sequence in (*self.waiting, *self.running) if sequence.is_aborted]
        for sequence in aborted:
            self._finish(sequence)
        try:
            self._run_batch()
        except Exception as error:
            for sequence, cache in self.running.items():
                sequence.error = error
                cache.rewind(0)
        batch = list(self.running)
        for sequence in batch:
            if sequence.error or (sequence.has_ended and not self._is_prefilling(sequence)):
                self._finish(sequence)
        return aborted + batch

    @contextmanager
    def _submitted(self, sequences: list[Sequence]) -> Iterator[None]:
        try:
            self.waiting += sequences
            yield
        finally:
            for sequence in sequences:
                sequence.is_aborted = not sequence.is_finished

    def _run_until_finished(self, sequence: Sequence, on_text: Callable[[str], object]) -> None:
        while not sequence.is_finished:
            sent = len(sequence.output.text)
            self.step()
            text = sequence.output.text[sent:]
            if text:
                on_text(text)
        if sequence.error:
            raise sequence.error

    def _run_batch(self) -> None:
        decoding = {sequence: cache for sequence, cache in self.running.items() if not self._is_prefilling(sequence)}
        has_room = len(self.running) < len(self._last_used)
        sequence = next(filterfalse(self._gains_by_waiting, self.waiting), None) if has_room else None
        if sequence:
            self.waiting.remove(sequence)
            self._admit(sequence)
        prefilling = list(filter(self._is_prefilling, self.running))
        if prefilling:
            sequence = min(prefilling, key=lambda sequence: self._last_used[self.running[sequence]])
            self._last_used[self.running[sequence]] = self._steps
            self.decoder.prefill(sequence, self.running[sequence], self._prefill_chunk)
        if self.decoder.drafter and len(decoding) == len(self.running) == 1:
            self._decode_speculatively(*decoding.popitem(), self.decoder.drafter)
        elif decoding:
            self.decoder.decode_batch(decoding)

    def _decode_speculatively(self, sequence: Sequence, cache: KVCache, drafter: Drafter) -> None:
        if self._scopes.get(drafter) != sequence.cache_scope:
            drafter.forget_text()
        self._scopes[drafter] = sequence.cache_scope
        self.decoder.decode_speculatively(sequence, cache, drafter)

    def _is_prefilling(self, sequence: Sequence) -> bool:
        return len(self.running[sequence]) < len(sequence.request.prompt_ids)

    def _gains_by_waiting(self, sequence: Sequence) -> bool:
        """Say whether a running prompt is about to prefill more of this one, which can then be copied."""
        prompt = sequence.request.prompt_ids
        return any(
            self._is_prefilling(other) and prompt[: len(cache) + 1] == other.request.prompt_ids[: len(cache) + 1]
            for other, cache in self.running.items()
            if other.cache_scope == sequence.cache_scope
        )

    def _free_slots(self) -> list[KVCache]:
        """Return the slots that no sequence has, the longest unused first."""
        free = (cache for cache in self._last_used if cache not in self.running.values())
        return sorted(free, key=self._last_used.__getitem__)

    def _admit(self, sequence: Sequence) -> None:
        # A cache holds no logits, so a prompt that is to be scored reuses nothing.
        prompt = sequence.request.prompt_ids[: 1 if sequence.scores_prompt else None]
        free = self._free_slots()
        caches = [cache for cache in (*free, *self.running.values()) if self._scopes.get(cache) == sequence.cache_scope]
        source = max(caches, key=lambda cache: cache.reusable(prompt), default=free[0])
        # A cache that mostly holds something else may be another conversation's, which is worth keeping.
        is_continued = source in free and 2 * source.reusable(prompt) >= len(source)
        cache = self.running[sequence] = source if is_continued else free[0]
        if cache not in caches:
            cache.rewind(0)
        self._scopes[cache] = sequence.cache_scope
        cache.rewind_for(prompt, *caches)
        sequence.cached_tokens = len(cache)

    def _finish(self, sequence: Sequence) -> None:
        if sequence in self.running:
            cache = self.running.pop(sequence)
            sequence.states = cache.states.copy()
            self._last_used[cache] = self._steps
        else:
            self.waiting.remove(sequence)
        sequence.is_finished = True
