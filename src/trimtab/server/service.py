"""From a request to its answers, as they are written. It knows nothing of HTTP."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from typing import NamedTuple

from trimtab.engine.grammar import Grammars
from trimtab.engine.model import Engine
from trimtab.engine.request import LogitsProcessor
from trimtab.engine.sampling import new_seed
from trimtab.errors import InputError
from trimtab.proofs.receipt import EngineRecord, Receipt, make_receipt
from trimtab.proofs.toploc import Bits, check_encoded, encode_proof, to_bits
from trimtab.server.job import Job
from trimtab.server.requests import Request
from trimtab.server.scheduler import Scheduler
from trimtab.text.gguf_tokenizer import GgufTokenizer


class Busy(Exception):
    pass


class Evidence(NamedTuple):
    receipt: Receipt
    fingerprints: list[str | None]  # by output token: the states that picked the first and the last
    validation: str | None  # JSON


@dataclass(frozen=True)
class Prover:
    model_sha256: str
    engine: EngineRecord
    topk: int  # of a fingerprint

    def evidence(self, job: Job, day: date, to_validate: str | None) -> Evidence:
        assert job.states is not None
        bits, output_ids, job.states = to_bits(job.states), job.transcript.token_ids, None
        first = len(job.order.prompt_ids) - 1
        fingerprints = [
            encode_proof(bits[place], self.topk) if place in (first, len(bits) - 1) else None
            for place in range(first, len(bits))
        ]
        receipt = make_receipt(job.order, output_ids, bits, self.model_sha256, self.engine, day)
        return Evidence(receipt, fingerprints, self._validate(bits[: first + 1], to_validate) if to_validate else None)

    def _validate(self, bits: Bits, fingerprint: str) -> str | None:
        """The state that picked the last token is the replay's last, unless that token was replayed too."""
        checks = [found for state in bits[-2:] if (found := check_encoded(state, fingerprint, self.topk))]
        nearest = min(checks, key=lambda found: (found.exp_mismatches, found.mant_err_mean), default=None)
        return json.dumps(asdict(nearest)) if nearest else None


class Update(NamedTuple):
    number: int  # of the answer
    job: Job
    is_last: bool
    evidence: Evidence | None = None


class Service:
    def __init__(
        self,
        name: str,
        engine: Engine,
        tokenizer: GgufTokenizer,
        scheduler: Scheduler,
        most: int,
        prover: Prover | None,
    ) -> None:
        """It takes on at `most` this many answers at once, running or waiting."""
        self.name, self.engine, self.tokenizer, self.scheduler = name, engine, tokenizer, scheduler
        self.most, self.held, self._prover = most, 0, prover
        self._grammars = Grammars(tokenizer, engine.hparams.vocabulary)

    @contextmanager
    def room_for(self, request: Request) -> Iterator[None]:
        if request.count > self.most:
            raise InputError(f"The request asks for more than {self.most} answers; split it, or raise --max-queue.")
        if self.held + request.count > self.most:
            raise Busy
        self.held += request.count
        try:
            yield
        finally:
            self.held -= request.count

    def prepare(self, request: Request, day: date) -> list[Job]:
        """All that can be refused is refused here, before a stream has begun."""
        jobs = []
        for index in range(request.count):
            if request.fingerprint(index) is not None and not self._prover:
                raise InputError("This server validates no fingerprints; start it with --toploc-verification.")
            order = request.order(index, self.tokenizer, day, new_seed())
            self.engine.check_room(len(order.prompt_ids))
            transcript = order.transcript(self.tokenizer, self.engine.context)
            jobs.append(Job(order, LogitsProcessor(order, self._grammars), transcript, request.top_logprobs_wanted()))
        return jobs

    async def updates(self, request: Request, jobs: list[Job], day: date) -> AsyncGenerator[Update, None]:
        """Each answer's last, and for a stream others before it. Closing this abandons the jobs."""
        changed, unfinished = asyncio.Event(), dict(enumerate(jobs))
        wake = partial(_wake, asyncio.get_running_loop(), changed)
        try:
            for job in jobs:
                job.on_end, job.on_token = wake, wake if request.stream else job.on_token
                self.scheduler.submit(job)
            while unfinished:
                await changed.wait()
                changed.clear()
                for number, job in list(unfinished.items()):
                    if not job.is_done:
                        yield Update(number, job, is_last=False)
                        continue
                    if job.error:
                        raise job.error
                    del unfinished[number]
                    evidence = None
                    if self._prover:
                        evidence = await asyncio.to_thread(self._prover.evidence, job, day, request.fingerprint(number))
                    yield Update(number, job, True, evidence)
        finally:
            for job in jobs:
                job.is_abandoned = True


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the loop has closed, since the server is stopping
        loop.call_soon_threadsafe(event.set)
