"""Keeps 32 clients on the server, with a tenth of their requests bad or abandoned. Prints a JSON line."""

import argparse
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
from clients import Server, questions, serving
from runs import report

from trimtab.system.terminal import note

CLIENTS = 32
KINDS = 60
PERIODS = 10
WAYS = {"whole": 45, "streamed": 45, "leaves": 5, "bad": 5}
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
TOOL = {"type": "function", "function": {"name": "record", "parameters": SCHEMA}}


def held_to(schema: dict) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def bad_bodies() -> list[dict | bytes]:
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    chain = {f"d{number}": {"items": {"$ref": f"#/$defs/d{number + 1}"}} for number in range(5000)} | {"d5000": {}}
    return [
        *(b"{", b"[]", b'{"messages": 3}', b"\xff\xfe", b'{"messages": [{"role": "user"}]}'),
        {"messages": [{"role": "user", "content": "word " * 399_000}]},
        hello | {"tools": [1] * 600_000},
        hello | held_to({"$ref": "#/$defs/d0", "$defs": chain}),
        hello | held_to({"type": "string", "pattern": "^a{999999999}$"}),
    ]


def soak(server: Server, bodies: list[dict], seconds: float) -> None:
    note("Asking each question alone")
    alone = [said(server.post(body)[1]) for body in bodies]
    bad = bad_bodies()
    is_over = threading.Event()

    def visit(way: str, draw: random.Random) -> str:
        which = draw.randrange(len(bodies))
        if way == "bad":
            status, text = server.post(draw.choice(bad))
            return f"{status} {json.loads(text)['error']['type']}"
        if way == "leaves":
            with closing(server.send(bodies[which] | {"stream": draw.random() < 0.5, "max_tokens": 2000})):
                time.sleep(draw.uniform(0, 12))
            return "left"
        status, text = server.post(bodies[which] | {"stream": way == "streamed"})
        return "same" if status == 200 and said(text) == alone[which] else f"DIFFERENT ({status})"

    def client(seed: int) -> Counter:
        draw = random.Random(seed)
        outcomes = Counter()
        while not is_over.is_set():
            [way] = draw.choices(list(WAYS), list(WAYS.values()))
            outcomes[f"{way}: {visit(way, draw)}"] += 1
        return outcomes

    process = psutil.Process(server.pid)
    peaks = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = pool.map(client, range(CLIENTS))
        try:
            for period in range(PERIODS):
                peaks.append(watch(process, seconds / PERIODS))
                note(f"{period + 1} of {PERIODS}: {peaks[-1]}")
        finally:
            is_over.set()
    time.sleep(1)
    report(outcomes=sum(outcomes, Counter()), peaks=peaks, after=usage(process), health=server.health())


def usage(process: psutil.Process) -> dict[str, int]:
    """Return the server's resident megabytes, those that its grammars' processes have besides, and its open files."""
    children = process.children(recursive=True)
    private = 0
    for child in children:
        with suppress(psutil.Error):
            private += child.memory_full_info().uss
    megabytes = {"megabytes": process.memory_info().rss // 10**6, "children_megabytes": private // 10**6}
    return megabytes | {"children": len(children), "files": process.num_fds()}


def watch(process: psutil.Process, seconds: float) -> dict[str, int]:
    """Return the peaks of `usage`, which is read each second."""
    peaks = Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        peaks |= Counter(usage(process))
        time.sleep(1)
    return dict(peaks)


def said(text: str) -> list:
    """Return each answer's text, calls, logprobs and receipt, from a response or a stream."""
    answers = {}
    for piece in (json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.endswith("}")):
        for choice in piece["choices"]:
            message = choice.get("message") or choice["delta"]
            parts = answers.setdefault(choice["index"], ["", [], []])
            parts[0] += message["content"] or ""
            parts[1] += [call["function"] for call in message.get("tool_calls", [])]
            parts[2] += (choice["logprobs"] or {"content": []})["content"]
            parts += filter(None, [choice.get("receipt") or piece.get("receipt")])
    return sorted(answers.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a `question`")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    draw = random.Random(0)
    extras = (
        {},
        {"logprobs": True, "top_logprobs": 3},
        {"stop": ["."], "n": 2},
        held_to(SCHEMA),
        {"tools": [TOOL], "tool_choice": "required"},
    )
    bodies = [
        body | {"max_tokens": draw.randint(1, 24)} | extras[number % len(extras)]
        for number, body in enumerate(questions(args.data, args.file, KINDS))
    ]
    with serving(args.file, "--threads", args.threads) as server:
        soak(server, bodies, 60 * args.minutes)


if __name__ == "__main__":
    main()
