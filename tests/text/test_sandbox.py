"""A chat template is a stranger's program."""

import pickle

import pytest

from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import rewrite
from tests.support.servers import HELLO, serving
from trimtab.errors import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.ollama.layout import Irregular, find_layout
from trimtab.text import sandbox
from trimtab.text.chat_format import call_formats
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.template import ChatRefused, ChatTemplate

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
ECHO = "{{ messages[0].content }}"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.3)


@pytest.mark.parametrize(
    "source",
    [
        LOOP,
        "{{ 'a' * 1000000000 }}",
        "{{ 'a'.center(messages | length * 1000000000) }}",
        "{{ 7 ** 999999999 }}",
        "{% set n = namespace(s='a') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ messages[0].content * 200000 }}",
    ],
)
def test_a_greedy_template_is_stopped_and_the_next_one_runs(source):
    with pytest.raises(InputError, match="use another template") as caught:
        ChatTemplate(source, {}).render(HELLO)
    assert not isinstance(caught.value, ChatRefused)  # which would be tried again in other forms
    assert ChatTemplate(ECHO, {}).render(HELLO) == "the river"


def test_a_long_chat_may_give_a_long_text():
    text = "é" * 3_000_000 + "\ud800"
    assert ChatTemplate(ECHO, {}).render([{"role": "user", "content": text}]) == text


def test_an_interruption_leaves_no_stale_answer(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    template = ChatTemplate(ECHO, {})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "load", interrupt)
        template.render([{"role": "user", "content": "a secret"}])
    assert template.render(HELLO) == "the river"


def test_an_overrun_is_not_run_again_and_jobs_can_be_refused_for_a_while(monkeypatch):
    looping, echo = ChatTemplate(LOOP, {}), ChatTemplate(ECHO, {})
    with pytest.raises(InputError, match="too much time"):
        looping.render(HELLO)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="too much time"):
        patch.setattr(sandbox.SANDBOX, "_ask", None)
        looping.render(HELLO)
    with sandbox.SANDBOX.refusing():
        for _ in range(2):
            with pytest.raises(InputError, match="too much time"):
                echo.render(HELLO)
    assert echo.render(HELLO) == "the river"


@pytest.mark.parametrize("flood", ["'}' * 900000", "'Zqx' * 300000", "'{\"a\":' * (1100 + messages | length)"])
def test_a_flood_of_text_within_the_limits_does_not_hang_its_readers(flood, roomy, tmp_path):
    turns = "{% for turn in messages %}{{ turn.content }}{{ turn.tool_calls | default('') | tojson }}{% endfor %}"
    source = f"{{{{ tools | tojson }}}}{turns}{{{{ {flood} }}}}"
    assert call_formats(ChatTemplate(source, {})) == ["json", "xml"]
    file = rewrite(roomy, tmp_path / "floods.gguf", {"tokenizer.chat_template": source})
    with pytest.raises(Irregular):
        find_layout(GgufTokenizer(read_gguf(file)))


def test_run_and_serve_give_an_error_for_a_template_that_loops(roomy, tmp_path):
    file = rewrite(roomy, tmp_path / "loops.gguf", {"tokenizer.chat_template": LOOP + ECHO})
    assert_refused(run_cli("run", file, "--prompt", "the river"), "takes too much time")
    with serving(file) as server:
        status, text = server.call("/v1/chat/completions", {"messages": HELLO})
        assert (status, "takes too much time" in text) == (400, True)
        status, text = server.call("/v1/chat/completions", {"messages": HELLO * 9000})
        assert (status, "9,000 turns" in text, "context_length_exceeded" in text) == (400, True, True)
        assert server.json("/v1/completions", {"prompt": "the river", "max_tokens": 1})["choices"]
