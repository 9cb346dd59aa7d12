"""Starts `trimtab serve` in a process of its own, and talks to it."""

import http.client
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.formats.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

CHAT = "/v1/chat/completions"
TOKENS = 128
SAMPLERS = (
    {"temperature": 0},
    {"temperature": 0.7, "min_p": 0.05},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9},
)


@dataclass(frozen=True)
class Server:
    address: str
    pid: int

    def send(self, body: dict | bytes, path: str = CHAT) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address)
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        return connection

    def post(self, body: dict | bytes, path: str = CHAT) -> tuple[int, str]:
        with closing(self.send(body, path)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def health(self) -> dict:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())

    def chat(self, body: dict) -> dict:
        status, text = self.post(body)
        assert status == 200, text
        return json.loads(text)


@contextmanager
def serving(file: Path, *flags: object, proves: bool = True) -> Iterator[Server]:
    command = [sys.executable, "-m", "trimtab", "serve", file, "--port", 0, *flags]
    command += ["--toploc-verification"] if proves else []
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            yield Server(url.removeprefix("http://"), process.pid)
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


def questions(data: Path, file: Path, count: int) -> list[dict]:
    """Return requests whose answers all have `TOKENS` tokens, since no end token can be sampled."""
    endless = dict.fromkeys(map(str, GgufTokenizer(read_gguf(file)).stop_ids), -100)
    return [
        {"messages": [{"role": "user", "content": json.loads(line)["question"]}], "max_tokens": TOKENS, "seed": seed}
        | {"logit_bias": endless}
        | SAMPLERS[seed % len(SAMPLERS)]
        for seed, line in enumerate(data.read_bytes().splitlines()[:count])
    ]
