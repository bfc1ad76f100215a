"""A Hub on loopback that serves folders, records what is fetched, and misbehaves on request."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from tests.models import contents

MODEL = "acme/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.token = None  # set, it gates the files
        self.status = None  # set, it is the answer to every request
        self.limited = 0  # how many of the next requests meet a rate limit
        self.plain = False  # like a simple mirror: no sizes in the listing, and no ranges
        self.drops = {}  # by file: after how many bytes each of its next downloads is cut off
        self.held, self.holding, self.release = set(), threading.Event(), threading.Event()
        self.hold_ranges = False  # whether a held file's header is held too
        self.sent = Counter()  # bytes, by file
        self.starts = []  # (file, offset) of each download

    def publish(self, folder, ref="main", extra=None):
        files = contents(folder) | (extra or {})
        self.refs[ref] = commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def stop(self):
        self.release.set()
        self.shutdown()
        self.server_close()


@contextmanager
def serving():
    hub = MockHub()
    threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()


def _described(data):
    """The ETag is a large file's SHA-256, and a small one's git id. Here every id is a SHA-256."""
    digest = hashlib.sha256(data).hexdigest()
    large = {"blobId": "0" * 40, "lfs": {"sha256": digest, "size": len(data), "pointerSize": 130}}
    return {"size": len(data)} | (large if len(data) > 10_000 else {"blobId": digest})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        match = re.fullmatch(rf"/(?:api/models/{MODEL}/revision|{MODEL}/resolve)/([^/]+)/?(.*)", path)
        if hub.limited:
            hub.limited -= 1
            return self._answer(429, {"Retry-After": 40})
        if hub.status or not match:
            return self._answer(hub.status or 401)
        revision, name = map(unquote, match.groups())
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if not name:
            siblings = [{"rfilename": n} | ({} if hub.plain else _described(data)) for n, data in files.items()]
            return self._answer(200, body=json.dumps({"sha": commit, "siblings": siblings}).encode())
        if hub.token and (given := self.headers["Authorization"]) != f"Bearer {hub.token}":
            return self._answer(403 if given else 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": str(given)})
        return self._send_file(commit, name, files[name])

    do_HEAD = do_GET

    def _send_file(self, commit, name, data):
        hub, status, first = self.server, 200, 0
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if asked and not hub.plain:
            status, first, last = 206, int(asked[1]), int(asked[2] or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
        if self.command == "HEAD":
            return self._answer(status, headers, data, 0)
        whole = not (asked and asked[2])
        if name in hub.held and (whole or hub.hold_ranges):
            hub.holding.set()
            hub.release.wait(120)
        if whole:
            hub.starts.append((name, first))
        cut = hub.drops[name].pop(0) if whole and hub.drops.get(name) else len(data)
        hub.sent[name] += min(cut, len(data))
        return self._answer(status, headers, data, cut)

    def _answer(self, status, headers=None, body=b"", cut=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body[:cut])

    def log_message(self, *arguments):
        pass


def point_at(hub, home, monkeypatch):
    """Give this process, and those that it starts, the mock as their Hub, an empty cache and no token."""
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
