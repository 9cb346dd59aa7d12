"""`--task judge`, against servers on this machine."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import rewrite
from tests.support.scripted import script_answers
from tests.support.servers import serving
from tests.support.tiny import write_lines
from trimtab.evaluate.judge import read_mark


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        status = self.server.statuses.pop() if self.server.statuses else 200
        self.answer(status, {"choices": [{"message": {"content": self.server.mark(body["messages"][0]["content"])}}]})

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(monkeypatch):
    """The candidate says "bad" to the first four questions, and something that the judge cannot mark to the fifth."""

    def reply(prompt, is_original):
        number = int(re.search(r"case (\d+)", prompt)[1])
        return "good" if is_original or number > 4 else "odd" if number == 4 else "bad"

    script_answers(monkeypatch, reply)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked = []
    server.statuses = []
    server.models = ["wise"]
    server.mark = lambda request: (
        "Hard to say." if '"odd"' in request else "**Correct**" if '"good"' in request else "INCORRECT."
    )
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def flags(exported, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": f"case {n}", "response": f"fine {n}"} for n in range(40)])
    return "gate", exported("llama"), exported("llama", "q4_0"), "--data", data, "--tokens", 8


def test_marks_are_blind_and_cached_and_unreadable_ones_are_counted(judge, flags, monkeypatch):
    monkeypatch.setenv("TRIMTAB_JUDGE_KEY", "sesame\r")
    flags = (*flags, "--task", "judge", "--judge", judge.url, "--max-drop", "20%", "--json")
    result = json.loads(run_cli(*flags).stdout)
    task = result["task"]
    assert (result["verdict"], task["problems"], task["solved"], task["lost"], task["unmarked"]) == (
        "passed",
        39,
        39,
        4,
        1,
    )
    assert len(judge.asked) == 40 + 5  # the same answer is never marked twice
    assert {(path, key, body["model"]) for path, key, body in judge.asked} == {
        ("/v1/chat/completions", "Bearer sesame", "wise")
    }
    assert not re.search("original|candidate|gguf", json.dumps(judge.asked))
    assert json.loads(run_cli(*flags).stdout)["task"] == task
    assert len(judge.asked) == 46  # only the unreadable one is asked again
    assert trimtab.cache(trimtab.CacheOptions()).kinds["marks"].entries == 1


def test_without_references_each_answer_is_marked_on_its_merits(judge, flags):
    task = json.loads(run_cli(*flags, "--prompt-field", "prompt", "--judge", judge.url, "--json").stdout)["task"]
    assert (task["measure"], task["lost"]) == ("accuracy", 4)
    assert '\\"reference\\"' not in json.dumps(judge.asked)


def test_a_busy_judge_is_asked_again_and_a_broken_one_is_named(judge, flags, monkeypatch):
    monkeypatch.setattr("trimtab.evaluate.judge.RETRY_SECONDS", (0, 0))
    judge.statuses = [401] * 40
    assert "--judge answered 401" in run_cli(*flags, "--judge", judge.url).stderr
    judge.models = ["a", "b"]
    assert_refused(run_cli(*flags, "--judge", judge.url), "name the judge with --judge-model")
    judge.statuses = [429, 503]
    assert run_cli(*flags, "--judge", judge.url, "--judge-model", "b").exit_code == 0
    with monkeypatch.context() as patch:
        patch.setenv("TRIMTAB_JUDGE_KEY", "open\N{NO-BREAK SPACE}sesame")
        assert_refused(run_cli(*flags, "--judge", judge.url), "TRIMTAB_JUDGE_KEY holds a character")
    judge.shutdown()
    judge.server_close()
    assert_refused(run_cli(*flags, "--judge", judge.url), "cannot be reached")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--task judge", "give --judge URL"),
        ("--task exact --judge http://127.0.0.1", "--judge is for --task judge"),
        ("--judge-model a", "There is no --judge"),
        ("--judge 127.0.0.1", "is not a URL"),
    ],
)
def test_the_flags_must_agree(flags, more, message):
    assert_refused(run_cli(*flags, *more.split()), message)


def test_trimtab_serve_can_judge_and_its_nonsense_passes_nothing(exported, flags, tmp_path):
    file = rewrite(exported("llama", "q8_0"), tmp_path / "judge.gguf", {"llama.context_length": 700})
    with serving(file) as server:
        done = run_cli(
            *flags, "--judge", f"{server.url}/v1", "--problems", 2, "--max-tokens", 2, "--max-drop", 0, "--json"
        )
    result = json.loads(done.stdout)
    assert (done.exit_code, result["verdict"], result["task"]["unmarked"]) == (1, "inconclusive", 2)
    assert "could not be read for 2 of 2" in result["reasons"][0]


@pytest.mark.parametrize(
    ("reply", "mark"),
    [
        *[
            ("CORRECT", True),
            ("incorrect.", False),
            ("<think>correct?</think>INCORRECT", False),
            ("So.\nVerdict: Correct", True),
        ],
        *[
            ("", None),
            ("not correct", None),
            ("CORRECT or INCORRECT", None),
            ("CORRECT\nINCORRECT", None),
            ("Correct?", None),
        ],
    ],
)
def test_a_reply_is_read_and_never_guessed(reply, mark):
    assert read_mark(reply) is mark
