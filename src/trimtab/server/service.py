"""Steps the engine's scheduler on a thread, and hands its progress to asyncio. It knows nothing of HTTP."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from typing import NamedTuple, Self

from trimtab.engine.decoding import Decoder
from trimtab.engine.sampling import new_seed
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.sequence import Sequence
from trimtab.errors import InputError
from trimtab.proofs.receipt import Evidence, Prover
from trimtab.server.length import BoundedTokenizer
from trimtab.server.metrics import Metrics
from trimtab.server.requests import Request
from trimtab.text.gguf_tokenizer import GgufTokenizer

PREFILL_CHUNK = 128  # tokens in one step, which is how long the other answers wait

Listener = Callable[[Sequence], None]


class Busy(Exception):
    pass


class Update(NamedTuple):
    number: int  # among the request's answers
    sequence: Sequence
    is_last: bool
    evidence: Evidence | None = None


class Service:
    def __init__(
        self,
        name: str,
        decoder: Decoder,
        tokenizer: GgufTokenizer,
        slots: int,
        max_queue: int,
        prover: Prover | None,
        inline_reasoning: bool = False,
    ) -> None:
        self.name, self.tokenizer, self._prover = name, tokenizer, prover
        self._inline_reasoning = inline_reasoning
        self.scheduler = Scheduler(decoder, tokenizer, slots, PREFILL_CHUNK, keeps_states=bool(prover))
        self.bounded_tokenizer, self.metrics = BoundedTokenizer(tokenizer, decoder.engine.context), Metrics()
        self.admitted, self._most = 0, slots + max_queue  # answers, running or waiting
        self._arriving = queue.SimpleQueue[tuple[Sequence, Listener] | None]()
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._arriving.put(None)
        self._thread.join()

    @contextmanager
    def room_for(self, request: Request) -> Iterator[None]:
        if request.count > self._most:
            raise InputError(f"The request asks for more than {self._most} answers; split it, or raise --max-queue.")
        if self.admitted + request.count > self._most:
            raise Busy
        self.admitted += request.count
        try:
            yield
        finally:
            self.admitted -= request.count

    def prepare(self, request: Request, day: date) -> list[Sequence]:
        """Return a sequence for each answer. All that can be refused is refused here, before a stream has begun."""
        sequences = []
        for index in range(request.count):
            if request.fingerprint(index) is not None and not self._prover:
                raise InputError("This server validates no fingerprints; start it with --toploc-verification.")
            wanted = request.generation_request(index, self.bounded_tokenizer, day, new_seed())
            wanted = wanted.with_inline_reasoning() if self._inline_reasoning else wanted
            sequences.append(self.scheduler.new_sequence(wanted, request.top_logprobs_wanted()))
        return sequences

    async def updates(self, request: Request, sequences: list[Sequence], day: date) -> AsyncGenerator[Update, None]:
        """Yield each answer's last update, and for a stream others before it. Closing this aborts the sequences."""
        loop, changed, unfinished = asyncio.get_running_loop(), asyncio.Event(), dict(enumerate(sequences))
        counters = {sequence: self.metrics.follow(sequence) for sequence in sequences}

        def wake(sequence: Sequence) -> None:
            counters[sequence]()
            if request.stream or sequence.is_finished:
                with suppress(RuntimeError):  # the loop has closed, since the server is stopping
                    loop.call_soon_threadsafe(changed.set)

        try:
            for sequence in sequences:
                self._arriving.put((sequence, wake))
            while unfinished:
                await changed.wait()
                changed.clear()
                for number, sequence in list(unfinished.items()):
                    if not sequence.is_finished:
                        yield Update(number, sequence, is_last=False)
                        continue
                    if sequence.error:
                        raise sequence.error
                    del unfinished[number]
                    evidence, fingerprint = None, request.fingerprint(number)
                    if self._prover:
                        evidence = await asyncio.to_thread(self._prover.evidence, sequence, day, fingerprint)
                    yield Update(number, sequence, True, evidence)
        finally:
            for sequence in sequences:
                sequence.is_aborted = True

    def _work(self) -> None:
        listeners: dict[Sequence, Listener] = {}
        while True:
            while not (listeners and self._arriving.empty()):
                if (arrival := self._arriving.get()) is None:
                    return
                sequence, listener = arrival
                listeners[sequence] = listener
                self.scheduler.waiting.append(sequence)
            for sequence in self.scheduler.step():
                listeners[sequence](sequence)
                if sequence.is_finished:
                    del listeners[sequence]
