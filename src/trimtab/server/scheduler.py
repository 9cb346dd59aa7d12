"""Runs jobs on one thread. Each round reads a part of one prompt, and then decodes a token for all the others.

A slot is a cache. It outlives its job, so that a later prompt can start from what it holds.
"""

import queue
import threading
from collections.abc import Sequence
from typing import Self

from trimtab.engine.cache import Cache
from trimtab.engine.decoding import Decoder, Drafts, Voice
from trimtab.engine.model import Floats
from trimtab.errors import InputError
from trimtab.server.job import Job

PROMPT_TOKENS = 128  # in one round, which is how long the others wait


class _Running(Voice):
    def __init__(self, job: Job, cache: Cache, unread: Sequence[int]) -> None:
        super().__init__(cache, job.order.sampler)
        self.job, self.unread = job, unread

    def pick(self, logits: Floats, position: int) -> int:
        try:
            if not self.job.transcript.ending:
                self.last = self.job.pick(logits, position)
        except InputError as error:
            self.job.error = error
        self.is_done = bool(self.job.transcript.ending or self.job.error)
        return self.last


class Scheduler:
    def __init__(self, decoder: Decoder, slots: int, keeps_states: bool) -> None:
        self._decoder, self._engine = decoder, decoder.engine
        self._free = [decoder.engine.new_cache(keeps_states) for _ in range(slots)]  # the longest unused first
        self._running: list[_Running] = []
        self._waiting: list[Job] = []
        self._arriving = queue.SimpleQueue[Job | None]()
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._arriving.put(None)
        self._thread.join()

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, job: Job) -> None:
        self._arriving.put(job)

    def _work(self) -> None:
        while True:
            while not (self._arriving.empty() and (self._running or self._waiting)):
                if (job := self._arriving.get()) is None:
                    return
                self._waiting.append(job)
            try:
                self._round()
            except Exception as error:  # it is reported to each client, and the server goes on
                for one in self._running:
                    one.job.error, one.is_done = error, True
                    one.cache.rewind(0)
            for one in [one for one in self._running if one.is_done or one.job.is_abandoned]:
                self._finish(one)

    def _round(self) -> None:
        self._waiting = [job for job in self._waiting if not job.is_abandoned]
        # One prompt at a time, so that the next can copy what the two share.
        if self._waiting and self._free and not any(one.unread for one in self._running):
            self._admit(self._waiting.pop(0))
        reading = next((one for one in self._running if one.unread), None)
        if reading:
            self._read(reading)
        voices = [one for one in self._running if not (one.unread or one.is_done)]
        if len(voices) == len(self._running) == 1:
            self._decoder.step_alone(voices[0], Drafts())
        elif voices:
            self._decoder.step_together(voices)

    def _admit(self, job: Job) -> None:
        prompt = job.order.prompt_ids
        source = max(self._free + [one.cache for one in self._running], key=lambda cache: cache.reusable(prompt))
        # A cache that mostly holds something else may be another conversation's, which is worth keeping.
        is_continued = source in self._free and 2 * source.reusable(prompt) >= len(source)
        self._free.remove(cache := source if is_continued else self._free[0])
        self._running.append(_Running(job, cache, cache.rewind_for(prompt, source)))
        job.cached_tokens = len(cache)

    def _read(self, one: _Running) -> None:
        states = self._engine.feed_each({one.cache: one.unread[:PROMPT_TOKENS]})
        one.unread = one.unread[PROMPT_TOKENS:]
        if not one.unread:
            one.pick(self._engine.logits(states[-1:])[0], len(one.cache))

    def _finish(self, one: _Running) -> None:
        self._running.remove(one)
        self._free.append(one.cache)
        one.job.states, one.job.is_done = one.cache.states.copy(), True
        one.job.on_end()
