"""A chat template is a stranger's program."""

import pickle
from unittest import mock

import pytest

from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import rewrite
from tests.support.servers import HELLO, serving
from trimtab.errors import InputError
from trimtab.text import sandbox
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


def test_an_overrun_is_not_run_again_and_jobs_that_wait_can_be_cancelled(monkeypatch):
    looping, echo = ChatTemplate(LOOP, {}), ChatTemplate(ECHO, {})
    with pytest.raises(InputError, match="too much time"):
        looping.render(HELLO)
    monkeypatch.setattr(sandbox.SANDBOX, "_ask", None)
    with pytest.raises(InputError, match="too much time"):
        looping.render(HELLO)
    turn = mock.MagicMock(__enter__=lambda _: sandbox.SANDBOX.cancel_waiting(), __exit__=lambda *_: None)
    monkeypatch.setattr(sandbox.SANDBOX, "_lock", turn)
    with pytest.raises(InputError, match="too much time"):
        echo.render(HELLO)


def test_run_and_serve_give_an_error_for_a_template_that_loops(roomy, tmp_path):
    file = rewrite(roomy, tmp_path / "loops.gguf", {"tokenizer.chat_template": LOOP + ECHO})
    assert_refused(run_cli("run", file, "--prompt", "the river"), "takes too much time")
    with serving(file) as server:
        status, text = server.call("/v1/chat/completions", {"messages": HELLO})
        assert (status, "takes too much time" in text) == (400, True)
        assert server.json("/v1/completions", {"prompt": "the river", "max_tokens": 1})["choices"]
