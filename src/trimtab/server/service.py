"""Steps the engine's schedulers on a thread, and hands their progress to asyncio. It knows nothing of HTTP."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import date
from typing import NamedTuple, Self

from starlette.concurrency import run_in_threadpool

from trimtab.engine.confidence import ConfidenceRule
from trimtab.engine.decoding import Decoder
from trimtab.engine.sampling import new_seed
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.sequence import Sequence
from trimtab.errors import InputError
from trimtab.proofs.receipt import ProofEvidence, Prover
from trimtab.routing.file import sending_on_if_too_long
from trimtab.server.length import BoundedTokenizer
from trimtab.server.metrics import Metrics
from trimtab.server.requests import ApiRequest
from trimtab.system.terminal import printable
from trimtab.text.gguf_tokenizer import GgufTokenizer

PREFILL_CHUNK = 128  # tokens in one step, which is how long the other answers wait

Listener = Callable[[Sequence], None]


class Busy(Exception):
    pass


class Update(NamedTuple):
    number: int  # among the request's answers
    sequence: Sequence
    is_last: bool
    evidence: ProofEvidence | None = None


class ServedModel:
    def __init__(
        self,
        name: str,
        decoder: Decoder,
        tokenizer: GgufTokenizer,
        slots: int,
        prover: Prover | None,
        rule: ConfidenceRule | None = None,
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.prover = prover
        self.rule = rule
        self.scheduler = Scheduler(decoder, tokenizer, slots, PREFILL_CHUNK, keeps_states=bool(prover))
        self.bounded_tokenizer = BoundedTokenizer(tokenizer, decoder.engine.context)


class Completion:
    """One model's answers to one request."""

    def __init__(self, model: ServedModel, request: ApiRequest, key: str, day: date, inline_reasoning: bool) -> None:
        """Make a sequence for each answer. All that can be refused is refused here, before a stream has begun."""
        self.model = model
        self.request = request
        self._day = day
        self.changed = asyncio.Event()
        self.sequences: list[Sequence] = []
        for index in range(request.count):
            if request.fingerprint(index) is not None and not model.prover:
                raise InputError("This server validates no fingerprints; start it with --toploc-verification.")
            wanted = request.generation_request(index, model.bounded_tokenizer, day, new_seed())
            wanted = wanted.with_inline_reasoning() if inline_reasoning else wanted
            sequence = model.scheduler.new_sequence(wanted, request.top_logprobs_wanted(), model.rule)
            sequence.cache_scope = (key, request.cache_salt)
            self.sequences.append(sequence)

    async def is_kept(self) -> bool:
        """Wait for the rule's verdicts. A reply names one model, so one answer that is sent on takes all with it."""
        while True:
            error = next((sequence.error for sequence in self.sequences if sequence.error), None)
            if error:
                raise error
            verdicts = {sequence.is_kept for sequence in self.sequences}
            if False in verdicts or None not in verdicts:
                return False not in verdicts
            self.changed.clear()
            await self.changed.wait()

    async def updates(self) -> AsyncGenerator[Update, None]:
        """Yield each answer's last update, and for a stream others before it."""
        unfinished = dict(enumerate(self.sequences))
        while unfinished:
            await self.changed.wait()
            self.changed.clear()
            for number, sequence in list(unfinished.items()):
                if not sequence.is_finished:
                    yield Update(number, sequence, is_last=False)
                    continue
                if sequence.error:
                    raise sequence.error
                del unfinished[number]
                evidence = None
                fingerprint = self.request.fingerprint(number)
                prover = self.model.prover
                if prover:
                    evidence = await asyncio.to_thread(prover.evidence, sequence, self._day, fingerprint)
                yield Update(number, sequence, True, evidence)


class Service:
    def __init__(self, name: str, models: list[ServedModel], most_answers: int, inline_reasoning: bool = False) -> None:
        """Serve one model, or a route's in the order that they are tried. They take turns on the one thread."""
        self.name = name
        self.models = models
        self.metrics = Metrics()
        self._inline_reasoning = inline_reasoning
        self.admitted = 0  # running or waiting
        self._most = most_answers
        self._has_one_vocabulary = all(model.tokenizer.tokens == models[0].tokenizer.tokens for model in models)
        self._arriving = queue.SimpleQueue[tuple[Scheduler, Sequence, Listener] | None]()
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._arriving.put(None)
        self._thread.join()

    def check_token_ids(self) -> None:
        if not self._has_one_vocabulary:
            raise InputError("The route's models have different tokenizers, so token ids mean nothing; send text.")

    @asynccontextmanager
    async def answering(self, request: ApiRequest, key: str) -> AsyncIterator[Completion]:
        """Yield the job whose answers are kept, as soon as that is known. Leaving the block aborts what is left."""
        with self._room_for(request):
            for job in await run_in_threadpool(self._jobs, request, key):
                with self._running(job):
                    if await job.is_kept():
                        self.metrics.answers.labels(printable(job.model.name)).inc(request.count)
                        yield job
                        return

    @contextmanager
    def _room_for(self, request: ApiRequest) -> Iterator[None]:
        if request.count > self._most:
            raise InputError(f"The request asks for more than {self._most} answers; split it, or raise --max-queue.")
        if self.admitted + request.count > self._most:
            raise Busy
        self.admitted += request.count
        try:
            yield
        finally:
            self.admitted -= request.count

    def _jobs(self, request: ApiRequest, key: str) -> list[Completion]:
        request.check_servable()
        if request.names_token_ids:
            self.check_token_ids()
        if len(self.models) > 1 and request.replays_text:
            raise InputError("A prompt's logprobs and a fingerprint belong to one model; serve it without the route.")
        jobs = []
        day = date.today()
        for model in self.models:
            with sending_on_if_too_long(model.rule):
                jobs.append(Completion(model, request, key, day, self._inline_reasoning))
        return jobs

    @contextmanager
    def _running(self, job: Completion) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        counters = {sequence: self.metrics.follow(sequence) for sequence in job.sequences}

        def wake(sequence: Sequence) -> None:
            counters[sequence]()
            if job.request.stream or sequence.is_finished:
                with suppress(RuntimeError):  # the loop has closed, since the server is stopping
                    loop.call_soon_threadsafe(job.changed.set)

        try:
            for sequence in job.sequences:
                self._arriving.put((job.model.scheduler, sequence, wake))
            yield
        finally:
            for sequence in job.sequences:
                sequence.is_aborted = True

    def _work(self) -> None:
        listeners: dict[Sequence, Listener] = {}
        while True:
            while not (listeners and self._arriving.empty()):
                arrival = self._arriving.get()
                if arrival is None:
                    return
                scheduler, sequence, listener = arrival
                listeners[sequence] = listener
                scheduler.waiting.append(sequence)
            for sequence in (sequence for model in self.models for sequence in model.scheduler.step()):
                listeners[sequence](sequence)
                if sequence.is_finished:
                    del listeners[sequence]
