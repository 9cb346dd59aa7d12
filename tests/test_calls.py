import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.text.calls import OPENINGS, Call, split_calls, surely_text

FUNCTIONS = {"f": ["s"], "g": []}
F, G = Call("f", '{"s": "1", "n": 2}'), Call("g", "{}")
AS_JSON = '{"name": "f", "arguments": {"s": "1", "n": 2}}'
AS_XML = "<function=f>\n<parameter=s>\n1\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("text", "before", "calls"),
    [
        (f'[1] So.\n<tool_call>\n{AS_JSON}\n</tool_call>\n<tool_call>{{"name": "g"}}</tool_call>', "[1] So.", [F, G]),
        (f'[TOOL_CALLS] [{AS_JSON}, {{"name": "g", "arguments": "{{}}"}}]', "", [F, G]),
        (f"Let me look.[{AS_JSON}]", "Let me look.", [F]),
        (AS_JSON.replace("arguments", "parameters"), "", [F]),
        (f"```json\n{AS_JSON}\n```", "", [F]),
        (f"<tool_call>\n{AS_XML}\n</tool_call>", "", [F]),
    ],
)
def test_each_familys_calls_are_found(text, before, calls):
    assert split_calls(text, FUNCTIONS) == (before, calls)


@pytest.mark.parametrize(
    "text", ["[]", "[" * 5000, AS_JSON[:-1], AS_JSON + " is how", '{"name": "h"}', '{"name": "f", "arguments": 3}']
)
def test_anything_else_stays_text(text):
    assert split_calls(text, FUNCTIONS) == (text, [])


@given(st.lists(st.sampled_from([*OPENINGS, AS_JSON, AS_XML, " ", "\n", "a", "[", "]", "<", "```"]), max_size=5))
def test_what_a_stream_shows_early_is_never_taken_back(parts):
    text, shown = "".join(parts), ""
    for stop in range(len(text) + 1):
        more = surely_text(text[:stop])
        assert more.startswith(shown)
        shown = more
    assert split_calls(text, FUNCTIONS)[0].startswith(shown)
