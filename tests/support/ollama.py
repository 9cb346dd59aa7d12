"""A real Ollama on loopback, with its models in a scratch folder and its cloud off."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

PROGRAM = Path(os.environ.get("OLLAMA", Path(__file__).parents[2] / ".tools/ollama/bin/ollama"))


class Ollama:
    def __init__(self, host, environment):
        self.url = f"http://{host}"
        self._environment = environment

    def create(self, name, modelfile):
        command = [PROGRAM, "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1000:]

    def post(self, path, **body):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def chat(self, model, messages, options=(), **more):
        options = {"temperature": 0, "num_thread": 1} | dict(options)
        return self.post("/api/chat", model=model, messages=messages, stream=False, options=options, **more)

    def prompt(self, model, messages, **more):
        reply = self.chat(model, messages, _debug_render_only=True, truncate=False, **more)
        return reply["_debug_info"]["rendered_template"]


@contextmanager
def serve_ollama(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    host = f"{address[0]}:{address[1]}"
    own = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(folder / "models"), "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_MAX_LOADED_MODELS": "1"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([PROGRAM, "serve"], env=environment, stdout=log, stderr=log)
    try:
        while server.poll() is None and not _listens(address):
            time.sleep(0.05)
        yield Ollama(host, environment)
    finally:
        server.terminate()
        server.wait()


def _listens(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0
