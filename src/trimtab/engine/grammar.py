"""Constrained decoding, to a JSON schema or a tool call. llguidance, in `matcher.py`, says which tokens may follow."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import InputError, needs_extra
from trimtab.text.chat import BaseTokenizer

Schema = dict[str, Any]

# Where whitespace is free, a small model can write nothing else until its tokens run out.
ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
SPECIAL = b"\xff"  # llguidance's mark of a token that is not text
MOST_COMPILING = 2  # at once, so that many costly grammars cannot take all the cores and memory
MOST_FORCED = 20_000  # characters. They are tokenized between two steps, while the other answers wait


def json_grammar(schema: Schema | None, functions: Mapping[str, Schema] | None = None, several: bool = False) -> str:
    """Return the Lark for a value of the schema, a call of one of the functions, or with `several` a list of calls."""
    rules = []
    starts = []
    if schema is not None:
        rules.append(f"value: %json {json.dumps(schema | ONE_LINE)}")
        starts.append("value")
    if functions:
        calls = []
        for number, (name, parameters) in enumerate(functions.items()):
            opening = f'{{"name": {json.dumps(name)}, "arguments": '
            calls.append(f'{json.dumps(opening)} arguments{number} "}}"')
            rules.append(f"arguments{number}: %json {json.dumps({'type': 'object'} | parameters | ONE_LINE)}")
        rules.append(f"call: {' | '.join(calls)}")
        starts.append('call | "[" call (", " call)* "]"' if several else "call")
    return "\n".join([f"start: {' | '.join(starts)}", *rules])


class Grammars:
    def __init__(self, vocabulary: BaseTokenizer, size: int) -> None:
        """Compile grammars for a model with `size` logits, which may be more than the vocabulary has tokens."""
        self.vocabulary = vocabulary
        self.size = size
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._compiling = threading.Semaphore(MOST_COMPILING)

    def compile(self, grammar: str) -> "Constraint":
        with needs_extra("serve"):
            from trimtab.engine import matcher
        if not self.vocabulary.stop_ids:
            raise InputError("The model has no end token, so it cannot be held to a schema; leave the schema out.")
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start(matcher.__file__)
            ours, theirs = Pipe()
            with theirs:
                send_handle(self._control, theirs.fileno(), 0)
        with self._compiling:
            return Constraint(partial(_ask, ours, self.vocabulary), grammar, self.size)

    def _start(self, program: str) -> None:
        vocabulary = self.vocabulary
        spelled = (vocabulary.spell(number) if number < len(vocabulary.tokens) else b"" for number in range(self.size))
        self._control, theirs = Pipe()
        with theirs:  # A session of its own keeps Ctrl-C from it, and a crash is reported to the client alone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", program],
                stdin=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._process)
        tokens = [text or b"%b<%d>" % (SPECIAL, number) for number, text in enumerate(spelled)]
        _ask(self._control, vocabulary, (tokens, sorted(vocabulary.stop_ids)))


class Constraint:
    def __init__(self, ask: Callable[[object], bytes], grammar: str, size: int) -> None:
        """Follow one answer. Its process in `matcher.py` lasts as long as this does."""
        self._ask = ask
        self._size = size
        self._unsent = list[int]()
        self._mask = ask(grammar)

    def allowed(self) -> NDArray[np.bool_]:
        if self._unsent:
            self._mask = self._ask(self._unsent)
            self._unsent = []
        return np.unpackbits(np.frombuffer(self._mask, np.uint8), count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._unsent.append(token)


def _ask(connection: Connection, vocabulary: BaseTokenizer, question: object) -> bytes:
    """Return the matcher's answer, and until it comes tokenize the text that the grammar forces."""
    try:
        connection.send(question)
        kind, value = connection.recv()
        while kind == "encode" and len(value) <= MOST_FORCED:
            connection.send(vocabulary.encode_answer(value))
            kind, value = connection.recv()
    except (EOFError, OSError):
        kind = "error"
        value = "it nests too deeply, or takes too much time or memory"
    if kind == "done":
        return value
    connection.close()
    problem = value.splitlines()[0] if kind == "error" else f"it forces over {MOST_FORCED:,} characters in a row"
    raise InputError(f"The schema cannot be enforced ({problem}); simplify it.")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
