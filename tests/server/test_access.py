"""Who may call the server, and what one client can learn of another."""

import pytest

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.servers import HELLO, Server, serving

pytestmark = pytest.mark.xdist_group("access")

CHAT = "/v1/chat/completions"
ASK = {"messages": HELLO, "max_tokens": 1}
SECRET = "the old river carries seven stones under a lamp"


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, cors_origin="http://localhost:3000", allowed_host="LLM.example.com:8443") as server:
        yield server


def status(server, **headers):
    return server.headers("POST", CHAT, ASK, content_type="text/plain", **headers)[0]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, 200),
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3001"}, 403),
        ({"origin": "http://localhost:3000"}, 200),
        ({"host": "example.com"}, 403),
        ({"host": "example.com", "origin": "http://example.com"}, 403),
        ({"host": "localhost.example.com"}, 403),
        ({"host": "127.0.0.1.example.com:8000"}, 403),
        ({"host": "[::1"}, 403),
        ({"host": "LocalHost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "192.0.2.7"}, 200),
        ({"host": "llm.example.com"}, 200),
        ({"host": "llm.example.com", "origin": "https://llm.example.com"}, 200),
    ],
)
def test_with_no_key_a_strange_page_is_refused(server, headers, expected):
    assert status(server, **headers) == expected
    assert server.headers("GET", "/health", **headers)[0] == expected


def test_a_key_opens_any_name_unless_names_are_listed(roomy):
    behind_proxy = {"host": "example.com", "origin": "app://editor"}
    with serving(roomy, api_key=["one", "two"]) as server:
        assert status(server, **behind_proxy) == 401
        assert status(server, **behind_proxy, authorization="Bearer two") == 200
    with serving(roomy, api_key="one", allowed_host="llm.example.com") as server:
        assert status(server, **behind_proxy, authorization="Bearer one") == 403


def test_an_open_server_must_be_asked_for(roomy, monkeypatch):
    monkeypatch.delenv("TRIMTAB_API_KEY", raising=False)
    assert_refused(run_cli("serve", roomy, "--host", "0.0.0.0", "--port", "0"), "--no-api-key")
    assert_refused(run_cli("serve", roomy, "--no-api-key", "--api-key", "one"), "leave it or --api-key out")
    assert_refused(run_cli("serve", roomy, "--api-key", "", "--api-key", "one"), "a key is empty")
    assert_refused(run_cli("serve", roomy, "--allowed-host", "https://example.com"), "not a host's name")
    monkeypatch.setenv("TRIMTAB_API_KEY", "one")
    with serving(roomy, api_key=None) as server:
        assert status(server) == 401
    with serving(roomy, host="0.0.0.0", no_api_key=True) as server:
        assert status(Server(server.url.replace("0.0.0.0", "127.0.0.1"), None)) == 200


@pytest.mark.parametrize("slots", [1, 4])
def test_no_prefix_is_shared_across_keys_or_salts(roomy, slots):
    def cached(key, **fields):
        usage = Server(server.url, key).chat(messages=[{"role": "user", "content": SECRET}], extra_body=fields).usage
        return usage.prompt_tokens_details.cached_tokens / (usage.prompt_tokens - 1)

    with serving(roomy, api_key=["one", "two"], parallel=slots) as server:
        assert [cached("one"), cached("one")] == [0, 1]
        assert [cached("two"), cached("two")] == [0, 1]
        assert [cached("two", cache_salt=salt) for salt in "abb"] == [0, 0, 1]
        assert cached("one", cache_salt="b") == 0


def test_keys_are_not_shown(roomy):
    assert "secret" not in repr(trimtab.ServeOptions(model=roomy, api_key="secret"))
