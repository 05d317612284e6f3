"""The requests that are made of a llama-server, and the shapes of its answers."""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener, getproxies

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.formats.validation import Schema, validated
from logitproof.model.chat import in_openai_form
from logitproof.progress import progress_bar

API_KEY = "LLAMA_API_KEY"
"""The environment variable from which llama-server itself takes its key."""
_MAX_ANSWER_BYTES, _MAX_COMPLAINT_BYTES = 2**28, 2**12
_SECONDS_BETWEEN_TRIES = 0.1
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|::1")


class ServedSizes(BaseModel):
    n_vocab: int
    n_embd: int
    n_params: int | None = None
    size: int | None = None
    """The bytes of all tensors."""


class _Served(BaseModel):
    id: str
    aliases: list[str] = []
    meta: ServedSizes | None = None
    status: Any = None
    """Only a server that loads its models on demand gives one."""


class _Models(BaseModel):
    data: list[_Served] = Field(min_length=1)


class _Slot(BaseModel):
    n_ctx: int = Field(gt=2)


class Properties(BaseModel):
    default_generation_settings: _Slot
    chat_template: str = ""


class _Tokens(BaseModel):
    tokens: list[int]


class _Rendered(BaseModel):
    prompt: str


class LikelyToken(BaseModel):
    id: NonNegativeInt
    logprob: float | None
    """JSON has no NaN."""


class _GeneratedToken(BaseModel):
    id: int
    top_logprobs: list[LikelyToken] = []
    """It is empty for a token that came out of speculative decoding."""


class _Completion(BaseModel):
    completion_probabilities: list[_GeneratedToken] = Field(min_length=1)
    tokens_evaluated: int


class _Bias(BaseModel):
    token: NonNegativeInt
    bias: float | None
    """JSON has no minus infinity, which bars a token."""


class _Sampling(BaseModel):
    logit_bias: list[_Bias] = []


class _Ending(BaseModel):
    stop_type: str
    generation_settings: _Sampling


class _Embedding(BaseModel):
    embedding: tuple[list[float | None]]
    """A server that does not pool gives a vector for each token."""


class ServerClient:
    def __init__(
        self, url: str, timeout: float, model: str | None = None, key: str = "", always_proxy: bool = False
    ) -> None:
        self.url, self._model, self._timeout, self._key = server_address(url), model, timeout, key
        self._is_direct = not always_proxy and avoids_proxy(self.url, has_key=bool(key))
        self._opener = build_opener(ProxyHandler({} if self._is_direct else None))
        self.chat_template = ""
        """The server's template, once it has been described."""

    def describe(self, file: Path) -> tuple[Properties, ServedSizes | None]:
        """Describes the model that was named, or else the only one, or else the one that is named like the file."""
        served = self._ask(_Models, "/v1/models").data
        wanted = {self._model} if self._model else {file.name, file.stem}
        chosen = [each for each in served if wanted & {each.id, *each.aliases}]
        if not chosen and (self._model or len(served) > 1):
            names = ", ".join(each.id for each in served[:8])
            raise InputError(f"{self.url} serves {names}; name one after the address, as in {self.url}#{served[0].id}")
        own = (chosen or served)[0]
        self._model = own.id if own.status or len(served) > 1 else None
        properties = self._ask(Properties, f"/props?{urlencode({'model': own.id})}" if self._model else "/props")
        self.chat_template = properties.chat_template
        # A model's sizes are known once it is loaded, which the last request has seen to.
        sizes = own.meta or next((x.meta for x in self._ask(_Models, "/v1/models").data if x.id == own.id), None)
        return properties, sizes

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self._ask(_Tokens, "/tokenize", {"content": text, "add_special": add_special}).tokens

    def render(self, chat: Prompt) -> "str | ServerRefusal":
        """Returns the prompt that the server makes of a chat, or its refusal to make one."""
        request: dict[str, Any] = {"messages": in_openai_form(chat)}
        if chat.tools:
            request["tools"] = chat.tools
        if chat.chat_template_kwargs:
            request["chat_template_kwargs"] = chat.chat_template_kwargs
        try:
            return self._ask(_Rendered, "/apply-template", request).prompt
        except ServerRefusal as refusal:
            return refusal

    @cached_property
    def letter(self) -> int:
        """Returns a token that is a whole character, which the server can be made to generate."""
        return [0, *self.encode("a", add_special=False)][-1]

    def listed_stops(self) -> set[int]:
        """Returns the tokens that the server bars when told to ignore EOS, which are those that end generation."""
        biases = self._generate(self.letter, ignore_eos=True).generation_settings.logit_bias
        return {each.token for each in biases if each.bias is None}

    def stops_at(self, token: int) -> bool:
        """Makes the server choose the token, and returns whether that ended its reply."""
        return self._generate(token).stop_type == "eos"

    def embed(self, token_ids: Sequence[int]) -> list[float | None]:
        request = {"content": [int(token) for token in token_ids], "embd_normalize": -1}
        return self._ask(RootModel[tuple[_Embedding]], "/embedding", request).root[0].embedding[0]

    def likeliest(
        self, token_ids: Sequence[int], top: int, fresh: bool, reply: Sequence[int]
    ) -> list[list[LikelyToken]]:
        """Returns the likeliest tokens before each token of the reply, which must repeat one token.

        A row after the first is empty where the server used speculative decoding.
        """
        request = {
            "prompt": [int(token) for token in token_ids],
            "n_predict": len(reply),
            "n_probs": top,
            "post_sampling_probs": False,
            "cache_prompt": not fresh,
            # It reports nothing with a token that is half a character. The bias does not reach the probabilities.
            **_choosing(reply[0]),
        }
        answer = self._ask(_Completion, "/completion", request)
        rows = [each.top_logprobs for each in answer.completion_probabilities]
        is_steered = len(reply) == 1 or [each.id for each in answer.completion_probabilities] == list(reply)
        is_whole = len(rows[0]) == top and all(len(row) in (0, top) for row in rows)
        if answer.tokens_evaluated != len(token_ids) or not is_steered or not is_whole:
            raise InputError(f"{self.url} did not give {top} log-probabilities for {len(token_ids)} tokens")
        return rows[: len(reply)]

    def _generate(self, token: int, **options: Any) -> _Ending:
        request = {"prompt": [token], "n_predict": 1, **_choosing(token), **options}
        return self._ask(_Ending, "/completion", request)

    def _ask(self, schema: type[Schema], route: str, body: dict[str, Any] | None = None) -> Schema:
        named = {"model": self._model} if self._model else {}
        data = None if body is None else json.dumps(body | named).encode()
        request = Request(self.url + route, data, {"Content-Type": "application/json"})
        if self._key:
            # A redirect must not carry the key to another host.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            answer = json.loads(self._once_loaded(request))
        except (OSError, HTTPException) as error:
            problem = f"{self.url} did not answer: {getattr(error, 'reason', error)}"
            if self._is_direct and self._key and "http" in getproxies():
                problem += (
                    ". It was not asked through http_proxy, which would see the API key; "
                    "use https, or set backend.always_proxy=true"
                )
            raise InputError(problem) from error
        except ValueError as error:
            raise InputError(f"{self.url}{route} did not answer in JSON; is it a llama-server?") from error
        return validated(schema, answer, f"{self.url}{route} did not answer as a llama-server does")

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
                return bytes(response.read(_MAX_ANSWER_BYTES))
        except HTTPError as error:
            with error:
                said = _complaint(error.read(_MAX_COMPLAINT_BYTES))
            if error.code == HTTPStatus.UNAUTHORIZED:
                raise InputError(f"{self.url} needs its API key in the environment variable {API_KEY}") from error
            # A proxy that cannot reach the server answers 503 too, in other words.
            if error.code == HTTPStatus.SERVICE_UNAVAILABLE and "loading" in said.lower():
                raise _StillLoading from error
            raise ServerRefusal(request.full_url, error.code, said) from error


class ServerRefusal(InputError):
    """The server is there, and will not do this."""

    def __init__(self, url: str, status: int, said: str) -> None:
        super().__init__(f"{url} answered {status}: {said[:300]}")
        self.status, self.said = status, said


class _StillLoading(Exception):
    pass


def _choosing(token: int) -> dict[str, Any]:
    """Returns the sampling options with which a server can only generate this token."""
    return {"samplers": ["temperature"], "temperature": 0, "logit_bias": [[token, 1e4]]}


def _complaint(body: bytes) -> str:
    """Returns the message of llama-server's error object, or the whole body of any other answer."""
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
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
