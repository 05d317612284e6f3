"""A Hub on this machine, with the real one's listings and ranges. It counts the bytes that it serves."""

import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "5e" * 20


def point_client_at(patch, port, cache):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for name, value in (("ENDPOINT", endpoint), ("HUGGINGFACE_CO_URL_TEMPLATE", template), ("HF_HUB_CACHE", cache)):
        patch.setattr(constants, name, str(value))
    patch.setattr(hf_api.api, "endpoint", endpoint)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


@contextmanager
def serving(repositories, cache, *, ranges=True, token=None):
    """Serves repositories of files, each a path or bytes. Yields the bytes that were served of each file, by name."""
    served = Counter()

    def size_of(file):
        return len(file) if isinstance(file, bytes) else file.stat().st_size

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(self.path.partition("?")[0]).removeprefix("/api/models")
            _, owner, repository, action, *rest = [*path.split("/", 5), ""]
            if (files := repositories.get(f"{owner}/{repository}")) is None:
                return self.answer(404, 0, {"X-Error-Code": "RepoNotFound"})
            if token and self.headers["Authorization"] != f"Bearer {token}":
                return self.answer(403, 0, {"X-Error-Code": "GatedRepo"})
            if action == "resolve":
                return self.send_file(rest[1], files[rest[1]])
            listing = [{"type": "file", "path": name, "size": size_of(x), "oid": COMMIT} for name, x in files.items()]
            info = {"id": f"{owner}/{repository}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(listing if action == "tree" else info).encode()
            self.answer(200, len(body), {})
            return self.wfile.write(body)

        do_HEAD = do_GET

        def send_file(self, name, file):
            first, end, headers = 0, size_of(file), {"ETag": sha256(name.encode()).hexdigest()}
            if asked := ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                first, end = int(asked[1]), min(int(asked[2]) + 1, end)
                if first >= end:
                    return self.answer(416, 0, {})
                headers["Content-Range"] = f"bytes {first}-{end - 1}/{size_of(file)}"
            self.answer(206 if asked else 200, end - first, headers)
            if self.command == "HEAD":
                return None
            served[name] += end - first
            if isinstance(file, bytes):
                return self.wfile.write(file[first:end])
            with file.open("rb") as stream:
                return self.connection.sendfile(stream, first, end - first) if end else None

        def answer(self, status, length, headers):
            self.send_response(status)
            for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": length, **headers}.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, pytest.MonkeyPatch.context() as patch:
        point_client_at(patch, server.server_port, cache)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield served
        finally:
            server.shutdown()
