"""The program that runs llguidance, with each grammar in a process of its own. `grammar.py` starts it and talks to it.

A grammar is a stranger's input, and it can overflow llguidance's stack or take any time and memory, when it is compiled
or at any later token. So this builds the vocabulary's trie once, and forks under limits for each grammar. A process
ends when its connection closes. It imports nothing of trimtab, so that it starts quickly.
"""

import json
import os
import re
import resource
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

# Limits on CPU time, which a busy machine does not use up.
COMPILE_SECONDS = 5
TOKEN_SECONDS = 0.5
MOST_BYTES = 1 << 30

# The widest bounds that llguidance takes. The first is the last float64 inside int64.
WIDEST = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), 2**63 - 1024)
WIDEST["maxLength"] = 2**32 - 1
SCHEMA = re.compile(r"(?<=%json )\{.*\}$", re.MULTILINE)  # in a Lark grammar


class Table:
    """A vocabulary, as llguidance takes one. Text is tokenized at the other end of the connection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.bos_token_id = None
        self.tokens, self.end_ids = connection.recv()
        self.eos_token_id = self.end_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        self.connection.send(("encode", text.decode()))
        return self.connection.recv()


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left a zombie
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = Connection(0)
    table = Table(control)
    tokenizer = LLTokenizer(TokenizerWrapper(table), eos_token=table.end_ids)
    control.send(("done", None))
    while True:
        with Connection(recv_handle(control)) as table.connection:
            if not os.fork():
                try:
                    control.close()
                    follow(tokenizer, table.connection)
                finally:
                    os._exit(0)


def follow(tokenizer: LLTokenizer, connection: Connection) -> None:
    """Take a grammar and then lists of tokens, and answer each with the mask of the tokens that may come next."""
    with suppress(ValueError):  # the system has a lower limit, or takes none
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)  # its signal ends the process
    grammar = connection.recv()
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():  # Only then, since the receipts of other grammars depend on their exact masks.
        with suppress(json.JSONDecodeError):
            narrow = SCHEMA.sub(lambda found: json.dumps(narrowed(json.loads(found[0]))), grammar)
            matcher = LLMatcher(tokenizer, narrow, log_level=0)
    while True:
        mask = matcher.compute_bitmask()
        connection.send(("error", matcher.get_error()[:200]) if matcher.is_error() else ("done", mask))
        tokens = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, TOKEN_SECONDS)
        for token in tokens:
            matcher.consume_token(token)


def narrowed(schema: Any) -> Any:
    """Return the schema with its bounds moved in to `WIDEST`. What satisfies the result satisfies the original."""
    if isinstance(schema, list):
        return list(map(narrowed, schema))
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in WIDEST and isinstance(value, int | float):
            result[key] = max(value, -WIDEST[key]) if "min" in key.lower() else min(value, WIDEST[key])
        elif key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            result[key] = {name: narrowed(inner) for name, inner in value.items()}
        elif key not in ("const", "enum"):
            result[key] = narrowed(value)
    return result


if __name__ == "__main__":
    main()
