"""Constrained decoding, to a JSON schema or a tool call. llguidance says which tokens may come next."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import InputError, needs_extra
from trimtab.text.chat import BaseTokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = dict[str, Any]

# Where whitespace is free, a small model can write nothing else until its tokens run out.
ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
SPECIAL = b"\xff"  # llguidance's mark of a token that is not text


def json_grammar(schema: Schema | None, functions: Mapping[str, Schema] | None = None, several: bool = False) -> str:
    """Return the Lark for a value of the schema, a call of one of the functions, or with `several` a list of calls."""
    rules, starts = [], []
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
        self._vocabulary, self.size = vocabulary, size

    def compile(self, grammar: str) -> "Constraint":
        with needs_extra("serve"):
            from llguidance import LLMatcher
        if not self._vocabulary.stop_ids:
            raise InputError("The model has no end token, so it cannot be held to a schema; leave the schema out.")
        return Constraint(LLMatcher(self._tokenizer, grammar, log_level=0), self.size)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        table = TokenizerWrapper(_Table(self._vocabulary, self.size))
        return LLTokenizer(table, eos_token=sorted(self._vocabulary.stop_ids))


class _Table:
    """A vocabulary, as llguidance takes one."""

    def __init__(self, vocabulary: BaseTokenizer, size: int) -> None:
        spelled = (vocabulary.spell(number) if number < len(vocabulary.tokens) else b"" for number in range(size))
        self.tokens = [text or b"%b<%d>" % (SPECIAL, number) for number, text in enumerate(spelled)]
        self.eos_token_id, self.bos_token_id, self._encode = min(vocabulary.stop_ids), None, vocabulary.encode_answer

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


class Constraint:
    def __init__(self, matcher: "LLMatcher", size: int) -> None:
        self._matcher, self._size = matcher, size
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0][:200]
            raise InputError(f"The schema cannot be enforced ({problem}); simplify it.")
