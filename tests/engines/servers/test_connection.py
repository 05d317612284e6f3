"""What lies between the client and a server: a proxy, and the time that loading takes. All runs on loopback."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from logitproof.engines.servers.connection import Connection, avoids_proxy
from logitproof.engines.servers.llama_server import LlamaServer
from logitproof.errors import InputError

TOKENS = 200, {"tokens": [7]}
LOADING = 503, {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}
"""The answer of llama-server, whose tiny test models load too soon for a test to see it."""


@contextmanager
def answering(*answers):
    """Yields an address, and the keys that arrive there. The last answer is repeated."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = answers[min(len(keys), len(answers) - 1)]
            keys.append(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys
        finally:
            server.shutdown()


def tokenized(connection):
    return LlamaServer(connection).encode("a", add_special=False)


@pytest.fixture
def keys_at_the_proxy(monkeypatch):
    with answering(TOKENS) as (proxy, keys):
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield keys


def test_a_server_is_waited_for_while_it_loads():
    with answering(LOADING, LOADING, TOKENS) as (url, _):
        assert tokenized(Connection(url, timeout=60)) == [7]


def test_but_not_for_good():
    with answering(LOADING) as (url, _), pytest.raises(InputError, match=r"still loading .* backend\.timeout"):
        tokenized(Connection(url, timeout=1))


def test_another_503_is_an_error_at_once():
    with answering((503, "no upstream"), TOKENS) as (url, _), pytest.raises(InputError, match=r"503: .no upstream"):
        tokenized(Connection(url, timeout=60))


@pytest.mark.parametrize("asked_for", [False, True])
def test_the_key_goes_through_a_proxy_only_when_asked_to(keys_at_the_proxy, asked_for):
    with answering(TOKENS) as (url, keys_at_the_server):
        tokenized(Connection(url, timeout=60, key="sesame", always_proxy=asked_for))
    sent = ["Bearer sesame"]
    assert (keys_at_the_proxy, keys_at_the_server) == ((sent, []) if asked_for else ([], sent))


def test_a_server_that_is_not_reached_without_the_proxy_names_the_setting(keys_at_the_proxy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        connection = Connection(f"http://127.0.0.1:{closed.getsockname()[1]}", timeout=60, key="sesame")
        with pytest.raises(InputError, match=r"backend\.always_proxy"):
            tokenized(connection)
    assert not keys_at_the_proxy


@pytest.mark.parametrize(
    ("url", "has_key", "is_direct"),
    [
        ("http://server.invalid", True, True),
        ("http://server.invalid", False, False),
        ("https://server.invalid", True, False),
        ("http://localhost:8080", False, True),
        ("http://[::1]:8080", False, True),
    ],
)
def test_which_addresses_are_asked_directly(url, has_key, is_direct):
    assert avoids_proxy(url, has_key) == is_direct
