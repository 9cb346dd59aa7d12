"""What `/metrics` says of the answers that a server generates."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Histogram

from trimtab.engine.sequence import Sequence

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._prompt = Counter("trimtab_prompt_tokens", "Tokens of the prompts that were read.", registry=registry)
        self._cached = Counter("trimtab_cached_tokens", "Those of them that needed no prefill.", registry=registry)
        self._generated = Counter("trimtab_generation_tokens", "Tokens that were generated.", registry=registry)
        self.answers = Counter("trimtab_answers", "Answers, by who writes them.", ["model"], registry=registry)
        self._first_token = Histogram(
            "trimtab_time_to_first_token_seconds", "From joining the queue.", registry=registry, buckets=SECONDS
        )

    def follow(self, sequence: Sequence) -> Callable[[], None]:
        """Return a function to call whenever the sequence, which joins the queue now, has changed."""
        queued = time.monotonic()
        counted = 0

        def count() -> None:
            nonlocal counted
            tokens = len(sequence.output.token_ids)
            if not counted and (tokens or (sequence.is_finished and sequence.prefill_seconds)):
                self._prompt.inc(len(sequence.request.prompt_ids))
                self._cached.inc(sequence.cached_tokens)
            if not counted and tokens:
                self._first_token.observe(time.monotonic() - queued)
            self._generated.inc(tokens - counted)
            counted = tokens

        return count
