"""Runs a server on a thread and a real socket, for the tests."""

import concurrent.futures
import http.client
import json
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager

import openai

import trimtab

HELLO = [{"role": "user", "content": "the river"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "$defs": {"city": {"enum": ["Oslo", "São Paulo"]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
AS_WEATHER = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}


class Server:
    def __init__(self, url, key):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        self.strict_client = self.client.copy(_extra_kwargs={"_strict_response_validation": True})

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "m", "messages": HELLO, "max_tokens": 40} | fields)

    def call(self, path, body=None):
        """Return the status and the body's text."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, data) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def headers(self, method, path, body=None, **sent):
        """Return the status and the headers."""
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            headers = {name.replace("_", "-"): value for name, value in sent.items()}
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.headers

    def json(self, path, body=None):
        status, text = self.call(path, body)
        assert status == 200, text
        return json.loads(text)


@contextmanager
def serving(file, **options):
    url = concurrent.futures.Future()
    finished = threading.Event()

    def on_ready(address):
        url.set_result(address)
        finished.wait()

    options = trimtab.ServeOptions(**{"model": file, "port": 0, "threads": 1} | options)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run = pool.submit(trimtab.serve, options, on_ready)
        try:
            concurrent.futures.wait([url, run], return_when="FIRST_COMPLETED")
            yield Server(url.result() if url.done() else run.result(), next(iter(options.accepted_keys()), None))
        finally:
            finished.set()
    run.result()
