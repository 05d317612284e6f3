"""Sends requests to a server, with its key, past or through a proxy, and within limits of time and size."""

import json
import os
import re
import time
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, RemoteDisconnected
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener, getproxies

from logitproof.errors import InputError
from logitproof.formats.validation import Schema, validated
from logitproof.progress import progress_bar

API_KEY = "LLAMA_API_KEY"
"""The environment variable from which llama-server itself takes its key. It holds the key of any other server too."""
_MAX_ANSWER_BYTES, _MAX_COMPLAINT_BYTES = 2**28, 2**12
_SECONDS_BETWEEN_TRIES = 0.1
_BUSY_OR_CUT_OFF = {
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
}
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|::1")


class Connection:
    def __init__(self, url: str, timeout: float, key: str = "", always_proxy: bool = False) -> None:
        self.url, self._timeout, self._key = server_address(url), timeout, key
        self._is_direct = not always_proxy and avoids_proxy(self.url, has_key=bool(key))
        self._opener = build_opener(ProxyHandler({} if self._is_direct else None))
        self.software = ""
        """The `Server` header of the latest answer."""

    def ask(self, schema: type[Schema], route: str, body: dict[str, Any] | None = None) -> Schema:
        """Posts the body, or gets the route if there is none."""
        try:
            answer = json.loads(self.send("GET" if body is None else "POST", route, body))
        except (ValueError, RecursionError) as error:
            raise StrangeAnswer(f"{self.url}{route} did not answer in JSON; is it a model server?") from error
        try:
            return validated(schema, answer, f"{self.url}{route} gave an answer of an unknown form")
        except InputError as error:
            raise StrangeAnswer(str(error)) from error

    def ask_if_offered(self, schema: type[Schema], route: str, body: dict[str, Any] | None = None) -> Schema | None:
        """Returns None if the server refuses, or answers in another form."""
        with suppress(ServerRefusal, StrangeAnswer, _NeedsKey):
            return self.ask(schema, route, body)
        return None

    def send(self, method: str, route: str, body: dict[str, Any] | Path | None = None) -> bytes:
        """Sends JSON or a file's bytes, and returns the answer as it is."""
        request = Request(self.url + route, headers={"Content-Type": "application/json"}, method=method)
        if self._key:
            # A redirect must not carry the key to another host.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        if not isinstance(body, Path):
            request.data = None if body is None else json.dumps(body).encode()
            return self._answer(request)
        with body.open("rb") as request.data:
            request.add_header("Content-Type", "application/octet-stream")
            request.add_header("Content-Length", str(body.stat().st_size))
            return self._answer(request)

    def _answer(self, request: Request) -> bytes:
        try:
            return self._once_loaded(request)
        except (OSError, HTTPException) as error:
            problem = f"{self.url} did not answer: {getattr(error, 'reason', error)}"
            if self._is_direct and self._key and "http" in getproxies():
                problem += (
                    ". It was not asked through http_proxy, which would see the API key; "
                    "use https, or set backend.always_proxy=true"
                )
            raise (HungUp if isinstance(error, RemoteDisconnected) else InputError)(problem) from error

    def _once_loaded(self, request: Request) -> bytes:
        """Repeats the request for as long as the server says that it is loading, and returns the answer."""
        deadline = time.monotonic() + self._timeout
        try:
            return self._send(request)
        except _StillLoading:
            with progress_bar("Waiting for the server to load its model", None):
                while time.monotonic() < deadline:
                    time.sleep(_SECONDS_BETWEEN_TRIES)
                    with suppress(_StillLoading):
                        return self._send(request)
        raise InputError(
            f"{self.url} was still loading its model after {self._timeout:g} seconds; "
            "try again, or raise backend.timeout"
        )

    def _send(self, request: Request) -> bytes:
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                self.software = response.headers.get("Server", "")
                return bytes(response.read(_MAX_ANSWER_BYTES))
        except HTTPError as error:
            with error:
                said = _complaint(error.read(_MAX_COMPLAINT_BYTES))
            if error.code == HTTPStatus.UNAUTHORIZED:
                raise _NeedsKey(f"{self.url} needs its API key in the environment variable {API_KEY}") from error
            # A proxy that cannot reach the server answers 503 too, in other words.
            if error.code == HTTPStatus.SERVICE_UNAVAILABLE and "loading" in said.lower():
                raise _StillLoading from error
            raise ServerRefusal(request.full_url, error.code, said) from error


class ServerRefusal(InputError):
    """The server is there, and will not do this."""

    def __init__(self, url: str, status: int, said: str) -> None:
        super().__init__(f"{url} answered {status}: {said[:300]}")
        self.status, self.said = status, said
        self.is_temporary = status in _BUSY_OR_CUT_OFF
        """The server is busy, or a gateway did not reach it. That says nothing about what was asked."""


class HungUp(InputError):
    """The server has taken the request, and closed the connection with no answer."""


class StrangeAnswer(InputError):
    """The server has answered, but not as one of its kind does."""


class _NeedsKey(InputError):
    pass


class _StillLoading(Exception):
    pass


def _complaint(body: bytes) -> str:
    """Returns the message of an error in any of the servers' forms, or the whole body of any other answer."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        error = (answer := json.loads(body)).get("error", answer)
        return error if isinstance(error, str) else str(error["message"])
    return body.decode(errors="replace")


def api_key() -> str:
    """Returns the user's key for a server, which is empty if there is none."""
    key = os.environ.get(API_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{API_KEY} must be one line of ASCII")
    return key


def avoids_proxy(url: str, has_key: bool) -> bool:
    """Says whether to go direct. A proxy sees the key in plain HTTP, and cannot reach this machine's loopback."""
    parts = urlsplit(url)
    return (has_key and parts.scheme == "http") or bool(_THIS_MACHINE.fullmatch(parts.hostname or ""))


def server_address(url: str) -> str:
    """Returns the server's root. People paste the address that they give to OpenAI clients, which ends in /v1."""
    try:
        parts = urlsplit(url)
        plain = parts.hostname and parts.port != 0 and not (parts.username or parts.password or parts.query)
    except ValueError:
        plain = False
    if not plain or parts.scheme not in ("http", "https"):
        # The address is not repeated, as it may hold a password.
        raise InputError("a server's address is http:// or https:// and a host, with no user, password or query")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
