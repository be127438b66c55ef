"""A Hub on loopback, with as much of its API as downloads and uploads need."""

import base64
import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

TOKEN = "hf_mock"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.private = {}, {}, {}  # the files by commit; the rest by repository
        self.failing = {}  # a status for each path that holds this text

    def publish(self, name, files, private=False):
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit], self.main[name], self.private[name] = files, commit, private
        return commit

    def files(self, name):
        return self.commits[self.main[name]]

    def answer(self, path, body, is_known):
        """The status, the content and the headers."""
        for text, status in self.failing.items():
            if text in path:
                return status, {}, {}
        if path == "/api/whoami-v2":
            return (200, {"name": "me"}, {}) if is_known else (401, {}, {})
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            self.publish(name, {}, asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": f"{self.url}/{name}"}, {}
        name, action, revision, file = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path
        ).groups()
        if name not in self.main:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        commit = revision if revision in self.commits else self.main[name]
        files = self.commits[commit]
        if action == "resolve" and file in files:
            return 200, files[file], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        if action == "resolve" or (action == "tree" and file):
            return 404, {}, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        if action == "tree":
            return 200, [{"type": "file", "path": one, "size": len(files[one]), "oid": "0"} for one in files], {}
        if action == "preupload":
            modes = [one | {"uploadMode": "regular", "shouldIgnore": False} for one in json.loads(body)["files"]]
            return 200, {"files": modes}, {}
        if action == "commit":
            changes = {line["value"].get("path"): line["value"] for line in map(json.loads, body.splitlines()[1:])}
            new = {one: base64.b64decode(change["content"]) for one, change in changes.items() if "content" in change}
            kept = {one: content for one, content in files.items() if one not in changes}
            commit = self.publish(name, kept | new, self.private[name])
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit}, {}
        return 200, {"id": name, "sha": commit, "private": self.private[name]}, {}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.server.answer(path, body, TOKEN in self.headers.get("Authorization", ""))
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch):
    """Points the Hub's client at a new mock. No other host can be reached meanwhile."""
    hub, resolve = MockHub(), socket.getaddrinfo

    def only_the_mock(host, port, *more, **options):
        assert (host, port) == hub.server_address
        return resolve(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock())  # retries do not wait
    huggingface_hub.close_session()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        huggingface_hub.close_session()
        hub.shutdown()
        hub.server_close()
