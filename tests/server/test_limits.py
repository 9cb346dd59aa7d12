"""No grammar and no prompt can take the engine from the others."""

import json

import numpy as np
import psutil
import pytest
from pydantic import BaseModel, ValidationError

from tests.support.servers import WEATHER
from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.grammar import Grammars, json_grammar
from trimtab.engine.matcher import narrowed
from trimtab.engine.model import Engine
from trimtab.engine.request import GenerationRequest
from trimtab.engine.scheduler import Scheduler
from trimtab.errors import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.server.fail_fast import FailsFast
from trimtab.server.length import PIECE, check_length
from trimtab.text.gguf_tokenizer import GgufTokenizer

pytestmark = pytest.mark.xdist_group("server")

CHAIN = {"$ref": "#/$defs/0", "$defs": {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(20_000)} | {"20000": {}}}


@pytest.fixture(scope="module")
def tokenizer(roomy):
    return GgufTokenizer(read_gguf(roomy))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, len(tokenizer.tokens))


@pytest.fixture
def takes(grammars, tokenizer):
    def takes(schema, text):
        """Say whether the text can be written to its end. Its tokens are the longest that the masks allow."""
        constraint = grammars.compile(json_grammar(schema))
        rest = text.encode()
        while rest:
            spelled = {tokenizer.spell(token): token for token in np.flatnonzero(constraint.allowed()).tolist()}
            piece = max(filter(rest.startswith, spelled), key=len, default=b"")
            if not piece:
                return False
            constraint.advance(spelled[piece])
            rest = rest[len(piece) :]
        return constraint.allowed()[min(tokenizer.stop_ids)]

    return takes


@pytest.mark.parametrize(
    "grammar",
    [
        json_grammar(CHAIN),
        json_grammar(None, {"tool": CHAIN}),
        json_grammar({"type": "string", "pattern": "(" * 5000 + ")" * 5000}),
        json_grammar({"const": "long " * 5000}),
        "start: " + "(" * 50_000 + '"a"' + ")" * 50_000,  # a receipt can hold any Lark
        "start: %json {]}",
    ],
    ids=["references", "tool", "pattern", "constant", "lark", "broken"],
)
def test_a_grammar_that_would_end_the_process_is_refused_and_others_go_on(grammar, grammars):
    other = grammars.compile(json_grammar(WEATHER))
    with pytest.raises(InputError, match="cannot be enforced"):
        grammars.compile(grammar)
    other.advance(int(other.allowed().argmax()))
    assert other.allowed().any()


def test_a_grammar_that_runs_away_in_the_middle_of_an_answer_is_stopped(takes):
    with pytest.raises(InputError, match="cannot be enforced"):
        takes({"type": "string", "pattern": "^[ab]c{999999999}$"}, '"ac')


def test_a_schema_may_refer_to_itself(takes):
    assert takes({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]")


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [0, -9 * 10**18, 9 * 10**18], [2**63, 0.5]),
        ({"type": "integer", "exclusiveMinimum": -(2**63), "maximum": 7}, [-5, 7], [8, -(2**63)]),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0.25, 10**15], [-1]),
        ({"type": "string", "maxLength": 2**63 - 1}, ["a"], [1]),
    ],
)
def test_bounds_at_the_ends_of_their_types_hold(bounds, inside, outside, takes):
    schema = {"type": "object", "properties": {"const": {"anyOf": [bounds]}}}
    assert [value for value in inside + outside if takes(schema, json.dumps({"const": value}))] == inside


def test_narrowing_leaves_values_alone():
    schema = {"enum": [{"maximum": 2**70}], "items": {"const": {"minimum": -(2**70)}}}
    assert narrowed(schema) == schema


def test_the_processes_end_with_their_owners_and_a_lost_one_is_replaced(tokenizer):
    before = set(psutil.Process().children(recursive=True))
    grammars = Grammars(tokenizer, len(tokenizer.tokens))
    constraint = grammars.compile(json_grammar(WEATHER))
    first, forked = sorted(set(psutil.Process().children(recursive=True)) - before, key=lambda one: not one.children())
    expected = constraint.allowed()
    del constraint
    forked.wait(60)
    first.kill()
    first.wait(60)
    assert np.array_equal(grammars.compile(json_grammar(WEATHER)).allowed(), expected)
    del grammars
    assert set(psutil.Process().children()) <= before


def test_a_text_that_just_fits_passes_the_length_check(tokenizer):
    text = max(tokenizer.tokens, key=len) * PIECE  # most cuts fall inside a token
    context = len(tokenizer.encode_piece(text))
    assert len(text) > 4 * context
    check_length(text, tokenizer, context)
    with pytest.raises(InputError, match="shorten it"):
        check_length(text * 3, tokenizer, context)


def test_a_body_stops_at_the_first_bad_item_of_each_list():
    class Inner(FailsFast, BaseModel):
        bias: dict[int, float]

    class Outer(FailsFast, BaseModel):
        prompt: str | list[list[int]]
        first: list[Inner]
        second: Inner | None = None

    bad = {"bias": {f"x{at}": 0 for at in range(99)}}
    with pytest.raises(ValidationError) as caught:
        Outer.model_validate_json(json.dumps({"prompt": [["x"] * 99] * 99, "first": [bad] * 99, "second": bad}))
    assert caught.value.error_count() == 4


def test_prompts_take_turns_and_one_waits_only_for_what_it_can_copy(roomy, tokenizer):
    decoder = Decoder(Engine(GgufModel(read_gguf(roomy)), 1))
    long = list(range(10, 210))
    requests = [GenerationRequest(prompt_ids=ids, max_tokens=3) for ids in (long, [*long[:150], 7], [*long[:5], 7])]
    scheduler = Scheduler(decoder, tokenizer, slots=3, prefill_chunk=10)
    finished = []
    sequences = list(map(scheduler.new_sequence, requests))
    scheduler.waiting += sequences
    while scheduler.waiting or scheduler.running:
        finished += [sequences.index(one) for one in scheduler.step() if one.is_finished]
    assert (finished, [one.cached_tokens for one in sequences]) == ([2, 1, 0], [0, 150, 5])
    alone = Scheduler(decoder, tokenizer).generate(requests)
    assert [one.output.token_ids for one in sequences] == [one.output.token_ids for one in alone]
