"""Measures the server: what batching gains, its speed beside llama.cpp's, and what proofs cost. Prints JSON lines."""

import argparse
import asyncio
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

from clients import TOKENS, questions, serving
from runs import report

import trimtab
from trimtab.commands.engine_options import load
from trimtab.formats.gguf.header import read_gguf
from trimtab.proofs.receipt import EngineRecord, Prover
from trimtab.proofs.toploc import TOPK
from trimtab.server.replies import ChatReply
from trimtab.server.requests import ChatRequest
from trimtab.server.service import ServedModel, Service
from trimtab.text.gguf_tokenizer import GgufTokenizer

ROUNDS = 4
PAIRS = 24
CLIENTS = 8
PROMPT = 32


def batching(file: Path, data: Path) -> None:
    """Time whole requests, prompts included. No prompt comes twice, so only the template's opening is ever cached."""
    requests = iter(questions(data, file, 8 * ROUNDS))
    ratios = []
    alone = []
    with serving(file) as server:
        for _ in range(ROUNDS):
            seconds = []
            for clients in (1, 4):
                with ThreadPoolExecutor(clients) as pool:
                    started = time.perf_counter()
                    list(pool.map(server.chat, [next(requests) for _ in range(4)]))
                seconds.append(time.perf_counter() - started)
            ratios.append(seconds[0] / seconds[1])
            alone.append(4 * TOKENS / seconds[0])
    report(work="four clients", ratio=statistics.median(ratios), ratios=ratios, alone=statistics.median(alone))


def peer(file: Path, data: Path) -> None:
    """Time eight clients over HTTP, and llama.cpp's C interface on the same prompts in one batch. Both are greedy."""
    from engine import alternate  # these need llama-cpp-python
    from engines import THREADS, Peer

    tokenizer = GgufTokenizer(read_gguf(file))
    encoded = (tokenizer.encode(json.loads(line)["question"]) for line in data.read_bytes().splitlines())
    unused = (ids[:PROMPT] for ids in encoded if len(ids) >= PROMPT)
    prompts = []

    def ask(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
        text = server.post(body | {"stream_options": {"include_usage": True}}, "/v1/completions")[1]
        return json.loads(text.split("data: ")[-2])["usage"]["completion_tokens"]

    def ours() -> float:
        prompts[:] = [next(unused) for _ in range(CLIENTS)]  # new ones, so that they are in no cache
        with ThreadPoolExecutor(CLIENTS) as pool:
            started = time.perf_counter()
            return sum(pool.map(ask, prompts)) / (time.perf_counter() - started)

    def theirs(engine: Peer) -> float:
        engine.rewind(0)
        started = time.perf_counter()
        runs = prompts
        for _ in range(TOKENS):
            runs = engine.feed(runs).argmax(-1, keepdims=True).tolist()
        return CLIENTS * TOKENS / (time.perf_counter() - started)

    peers = [partial(theirs, Peer(file, PROMPT + TOKENS, CLIENTS, flash)) for flash in (True, False)]
    with serving(file, "--threads", THREADS, proves=False) as server:
        report(work="eight clients beside llama.cpp", **alternate(ours, peers, rounds=3))


def proving(file: Path, data: Path) -> None:
    """Time two services that take turns on one copy of the weights, and also the prover by itself."""
    decoder, tokenizer = load(trimtab.ServeOptions(model=file, draft="off"))
    prover = Prover("", EngineRecord(name="", context=1), TOPK)
    inside = []
    evidence = Prover.evidence

    def timed(*arguments):
        started = time.perf_counter()
        result = evidence(*arguments)
        inside.append(time.perf_counter() - started)
        return result

    async def answer(service: Service, request: ChatRequest) -> float:
        started = time.perf_counter()
        async with service.answering(request) as job:
            lasts = [one async for one in job.updates() if one.is_last]
        json.dumps(ChatReply(job.model, job.sequences, request).whole(lasts))
        return time.perf_counter() - started

    seconds = {True: [], False: []}
    with (
        Service("", [ServedModel("", decoder, tokenizer, 1, prover)], 1) as proved,
        Service("", [ServedModel("", decoder, tokenizer, 1, None)], 1) as plain,
        mock.patch.object(Prover, "evidence", timed),
    ):
        for number, body in enumerate(questions(data, file, PAIRS)):
            for proves in (True, False)[:: (-1) ** (number // 4)]:
                seconds[proves].append(asyncio.run(answer(proved if proves else plain, ChatRequest(**body))))
    ratios = [one / bare for one, bare in zip(seconds[True], seconds[False], strict=True)]
    share = sum(inside) / sum(seconds[False])
    report(work="proving", ratio=statistics.median(ratios), quartiles=statistics.quantiles(ratios)[::2], share=share)


def main() -> None:
    parts = {part.__name__: part for part in (batching, peer, proving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a `question`")
    parser.add_argument("--work", nargs="+", required=True, choices=parts)
    args = parser.parse_args()
    for name in args.work:
        parts[name](args.file, args.data)


if __name__ == "__main__":
    main()
