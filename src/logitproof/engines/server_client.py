"""The requests that are made of a llama-server, and the shapes of its answers."""

import json
import os
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from logitproof.errors import InputError
from logitproof.formats.validation import Schema, validated

API_KEY = "LLAMA_API_KEY"
"""The environment variable from which llama-server itself takes its key."""
_MAX_ANSWER_BYTES = 2**28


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


class _Choice(BaseModel):
    id: int
    top_logprobs: list[LikelyToken] = Field(min_length=2)


class _Completion(BaseModel):
    completion_probabilities: list[_Choice] = Field(min_length=1)
    tokens_evaluated: int


class _Embedding(BaseModel):
    embedding: tuple[list[float | None]]
    """A server that does not pool gives a vector for each token."""


class ServerClient:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self.url, self._model, self._timeout = server_address(url), model, timeout
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{API_KEY} must be one line of ASCII")

    def describe(self, file: Path) -> tuple[Properties, ServedSizes | None]:
        """Of the model that was named, or else of the only one, or else of the one that is named like the file."""
        served = self._ask(_Models, "/v1/models").data
        wanted = {self._model} if self._model else {file.name, file.stem}
        chosen = [each for each in served if wanted & {each.id, *each.aliases}]
        if not chosen and (self._model or len(served) > 1):
            names = ", ".join(each.id for each in served[:8])
            raise InputError(f"{self.url} serves {names}; name one after the address, as in {self.url}#{served[0].id}")
        own = (chosen or served)[0]
        self._model = own.id if own.status or len(served) > 1 else None
        properties = self._ask(Properties, "/props" + f"?{urlencode({'model': own.id})}" * bool(self._model))
        # A model's sizes are known once it is loaded, which the last request has seen to.
        sizes = own.meta or next((x.meta for x in self._ask(_Models, "/v1/models").data if x.id == own.id), None)
        return properties, sizes

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self._ask(_Tokens, "/tokenize", {"content": text, "add_special": add_special}).tokens

    def render(self, messages: list[dict[str, Any]]) -> str:
        return self._ask(_Rendered, "/apply-template", {"messages": messages}).prompt

    def embed(self, token_ids: Sequence[int]) -> list[float | None]:
        request = {"content": [int(token) for token in token_ids], "embd_normalize": -1}
        return self._ask(RootModel[tuple[_Embedding]], "/embedding", request).root[0].embedding[0]

    def likeliest(
        self, token_ids: Sequence[int], top: int, fresh: bool, reply: Sequence[int]
    ) -> list[list[LikelyToken]]:
        """Before each token of the reply, which must repeat one token."""
        request = {
            "prompt": [int(token) for token in token_ids],
            "n_predict": len(reply),
            "n_probs": top,
            "post_sampling_probs": False,
            "cache_prompt": not fresh,
            "samplers": ["temperature"],
            "temperature": 0,
            # It reports nothing with a token that is half a character. The bias does not reach the probabilities.
            "logit_bias": [[reply[0], 1e4]],
        }
        answer = self._ask(_Completion, "/completion", request)
        rows = [each.top_logprobs for each in answer.completion_probabilities]
        is_steered = len(reply) == 1 or [each.id for each in answer.completion_probabilities] == list(reply)
        if answer.tokens_evaluated != len(token_ids) or not is_steered or any(len(row) != top for row in rows):
            raise InputError(f"{self.url} did not give {top} log-probabilities for {len(token_ids)} tokens")
        return rows[: len(reply)]

    def _ask(self, schema: type[Schema], route: str, body: dict[str, Any] | None = None) -> Schema:
        named = {"model": self._model} if self._model else {}
        data = None if body is None else json.dumps(body | named).encode()
        request = Request(self.url + route, data, {"Content-Type": "application/json"})
        if self._key:
            # A redirect must not carry the key to another host.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urlopen(request, timeout=self._timeout) as response:
                answer = json.loads(response.read(_MAX_ANSWER_BYTES))
        except HTTPError as error:
            with error:
                said = error.read(300).decode(errors="replace")
            if error.code == 401:
                raise InputError(f"{self.url} needs its API key in the environment variable {API_KEY}") from error
            raise ServerRefusal(f"{self.url}{route} answered {error.code}: {said}") from error
        except (OSError, HTTPException) as error:
            raise InputError(f"{self.url} did not answer: {getattr(error, 'reason', error)}") from error
        except ValueError as error:
            raise InputError(f"{self.url}{route} did not answer in JSON; is it a llama-server?") from error
        return validated(schema, answer, f"{self.url}{route} did not answer as a llama-server does")


class ServerRefusal(InputError):
    """The server is there, and will not do this."""


def server_address(url: str) -> str:
    """People paste the address that they give to OpenAI clients, which ends in /v1."""
    try:
        parts = urlsplit(url)
        plain = parts.hostname and parts.port != 0 and not (parts.username or parts.password or parts.query)
    except ValueError:
        plain = False
    if not plain or parts.scheme not in ("http", "https"):
        # The address is not repeated, as it may hold a password.
        raise InputError("a server's address is http:// or https:// and a host, with no user, password or query")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
