"""A hub on this machine, which answers the hub's own client as the real one does."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

ROUTES = {
    "listing": r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()",
    "revision": r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()",
    "file": r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)",
}


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.gated = set()
        self.lists_with_revision = True
        self.faults = {route: [] for route in ROUTES}  # the statuses of the next answers. 0 drops the connection
        self.downloads = []  # the files that were asked for whole
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files, branch="main"):
        """`files` is a folder, or paths or bytes by name. Return the commit."""
        files = {path.name: path for path in files.iterdir()} if isinstance(files, Path) else files
        files = {name: one.read_bytes() if isinstance(one, Path) else one for name, one in sorted(files.items())}
        commit = sha1(b"".join(name.encode() + content for name, content in files.items()))
        self.revisions.setdefault(repository, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        matches = [(route, found) for route, pattern in ROUTES.items() if (found := re.fullmatch(pattern, path))]
        if not matches:
            return self.reply(404)
        route = matches[0][0]
        repository, revision, name = (unquote(one or "") for one in matches[0][1].groups())
        if hub.faults[route]:
            status = hub.faults[route].pop(0)
            return status and self.reply(status)
        if repository not in hub.revisions:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})  # so that a private repository looks the same
        revision = revision or "main"
        if revision not in hub.revisions[repository]:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository][revision]
        if route == "revision":
            siblings = {"siblings": [{"rfilename": key} for key in files]} if hub.lists_with_revision else {}
            return self.reply(200, content=json.dumps({"id": repository, "sha": commit} | siblings).encode())
        if route == "listing":
            entries = [{"type": "file", "path": key, "size": len(one), "oid": sha1(one)} for key, one in files.items()]
            return self.reply(200, content=json.dumps(entries).encode())
        if repository in hub.gated:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        content = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha1(files[name])}"'}
        span = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        if span:
            start = content[: int(span[1]) + 1]
            return self.reply(206, headers | {"Content-Range": f"bytes 0-{len(start) - 1}/{len(content)}"}, start)
        hub.downloads += [name] * (self.command == "GET")
        return self.reply(200, headers, content)

    do_HEAD = do_GET

    def reply(self, status, headers=(), content=b""):
        self.send_response(status)
        for key, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def serve_hub(folder, monkeypatch):
    """Yield a hub, which is the only one that the client knows meanwhile. It has an empty cache, and no token."""
    import huggingface_hub
    from huggingface_hub import constants

    hub = Hub()
    settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": False}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    no_waits = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_waits)
    huggingface_hub.close_session()
    yield hub
    hub.stop()
    huggingface_hub.close_session()
