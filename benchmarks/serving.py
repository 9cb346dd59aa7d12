"""Measures the server: what batching gains, what proofs cost, and whether it lasts. Prints JSON lines."""

import argparse
import asyncio
import http.client
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date
from pathlib import Path
from unittest import mock

import psutil
from clients import TOKENS, Server, questions, serving
from runs import report

import trimtab
from trimtab.commands.engine_options import load
from trimtab.proofs.receipt import EngineRecord, Prover
from trimtab.proofs.toploc import TOPK
from trimtab.server.replies import ChatReply
from trimtab.server.requests import ChatRequest
from trimtab.server.service import Service

ROUNDS, PAIRS = 4, 24
SOAK_REQUESTS, SOAK_CLIENTS, SOAK_KINDS = 1000, 32, 60
MALFORMED = (b"{", b"[]", b'{"messages": 3}', b"\xff\xfe", b'{"messages": [{"role": "user"}]}', b" " * 200_000)
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
TOOL = {"type": "function", "function": {"name": "record", "parameters": SCHEMA}}


def batching(file: Path, data: Path) -> None:
    """Time whole requests, prompts included. No prompt comes twice, so only the template's opening is ever cached."""
    requests, ratios, alone = iter(questions(data, file, 8 * ROUNDS)), [], []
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


def proving(file: Path, data: Path) -> None:
    """Time two services that take turns on one copy of the weights, and also the prover by itself."""
    decoder, tokenizer = load(trimtab.ServeOptions(model=file, draft="off"))
    prover, inside, evidence = Prover("", EngineRecord(name="", context=1), TOPK), [], Prover.evidence

    def timed(*arguments):
        started = time.perf_counter()
        result = evidence(*arguments)
        inside.append(time.perf_counter() - started)
        return result

    async def answer(service: Service, request: ChatRequest) -> float:
        started, sequences = time.perf_counter(), service.prepare(request, date.today())
        [last] = [one async for one in service.updates(request, sequences, date.today()) if one.is_last]
        json.dumps(ChatReply(service, sequences, request).whole([last]))
        return time.perf_counter() - started

    seconds = {True: [], False: []}
    with (
        Service("", decoder, tokenizer, 1, 0, prover) as proved,
        Service("", decoder, tokenizer, 1, 0, None) as plain,
        mock.patch.object(Prover, "evidence", timed),
    ):
        for number, body in enumerate(questions(data, file, PAIRS)):
            for proves in (True, False)[:: (-1) ** (number // 4)]:
                seconds[proves].append(asyncio.run(answer(proved if proves else plain, ChatRequest(**body))))
    ratios = [one / bare for one, bare in zip(seconds[True], seconds[False], strict=True)]
    share = sum(inside) / sum(seconds[False])
    report(work="proving", ratio=statistics.median(ratios), quartiles=statistics.quantiles(ratios)[::2], share=share)


def soak(file: Path, data: Path) -> None:
    draw, memory = random.Random(0), []
    extras = (
        {},
        {"logprobs": True, "top_logprobs": 3},
        {"stop": ["."], "n": 2},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"tools": [TOOL], "tool_choice": "required"},
    )
    bodies = [
        body | {"max_tokens": draw.randint(1, 24)} | extras[number % len(extras)]
        for number, body in enumerate(questions(data, file, SOAK_KINDS))
    ]
    ways = draw.choices(("whole", "streamed", "leaves", "malformed"), (4, 3, 2, 1), k=SOAK_REQUESTS)
    with serving(file, "--max-body", "100KB", "--max-queue", 28) as server:
        alone = [said(server.post(body)[1]) for body in bodies]

        def client(number: int) -> str:
            which = random.Random(number).randrange(len(bodies))
            outcome = visit(server, ways[number], number, bodies[which], alone[which])
            memory.append(psutil.Process(server.pid).memory_info().rss)
            return f"{ways[number]}: {outcome}"

        with ThreadPoolExecutor(SOAK_CLIENTS) as pool:
            outcomes = Counter(pool.map(client, range(SOAK_REQUESTS)))
        time.sleep(1)
        with closing(http.client.HTTPConnection(server.address)) as connection:
            connection.request("GET", "/health")
            health = json.load(connection.getresponse())
    tenths = [
        round(max(memory[first : first + len(memory) // 10]) / 1e6)
        for first in range(0, len(memory), len(memory) // 10)
    ]
    report(work="soak", outcomes=outcomes, megabytes_by_tenth=tenths, health=health)


def visit(server: Server, way: str, number: int, body: dict, expected: list) -> str:
    if way == "malformed":
        status, text = server.post(MALFORMED[number % len(MALFORMED)])
        return f"{status} {json.loads(text)['error']['type']}"
    if way == "leaves":
        with closing(server.send(body | {"stream": number % 2 == 0, "max_tokens": 2000})):
            time.sleep(random.Random(number).uniform(0, 12))
        return "left"
    while (reply := server.post(body | {"stream": way == "streamed"}))[0] == 429:
        time.sleep(1)
    return "same" if said(reply[1]) == expected else "DIFFERENT"


def said(text: str) -> list:
    """Return each answer's text, calls, logprobs and receipt, from a response or a stream."""
    answers = {}
    for piece in (json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.endswith("}")):
        for choice in piece["choices"]:
            message, parts = choice.get("message") or choice["delta"], answers.setdefault(choice["index"], ["", [], []])
            parts[0] += message["content"] or ""
            parts[1] += [call["function"] for call in message.get("tool_calls", [])]
            parts[2] += (choice["logprobs"] or {"content": []})["content"]
            parts += filter(None, [choice.get("receipt") or piece.get("receipt")])
    return sorted(answers.items())


def main() -> None:
    parts = {part.__name__: part for part in (batching, proving, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a `question`")
    parser.add_argument("--work", nargs="+", required=True, choices=parts)
    args = parser.parse_args()
    for name in args.work:
        parts[name](args.file, args.data)


if __name__ == "__main__":
    main()
