"""A running llama-server, seen through the log-probabilities of its likeliest tokens, or an encoder's vector."""

import json
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from logitproof.engines.base import Backend, Precision, Sample, Visit
from logitproof.engines.ggml_rounding import ggml_precision
from logitproof.errors import InputError
from logitproof.formats.validation import Schema, validated
from logitproof.graph.operators import Product
from logitproof.model.model import NativeModel

_MAX_ANSWER_BYTES = 2**28


class _Facts(BaseModel):
    n_vocab: int
    n_embd: int


class _Served(BaseModel):
    meta: _Facts


class _Models(BaseModel):
    data: list[_Served] = Field(min_length=1, max_length=1)


class _Slot(BaseModel):
    n_ctx: int = Field(gt=2)


class _Properties(BaseModel):
    default_generation_settings: _Slot


class _Tokens(BaseModel):
    tokens: list[int] = Field(min_length=1)


class _Candidate(BaseModel):
    id: NonNegativeInt
    logprob: float | None
    """JSON has no NaN."""


class _Choice(BaseModel):
    top_logprobs: list[_Candidate] = Field(min_length=2)


class _Completion(BaseModel):
    completion_probabilities: list[_Choice] = Field(min_length=1)
    tokens_evaluated: int


class _Embedding(BaseModel):
    embedding: tuple[list[float | None]]
    """A server that does not pool gives a vector for each token."""


class ServerBackend(Backend):
    name = "server"
    computes_here = has_exact_taps = False

    def __init__(self, model: NativeModel, url: str, top: int, positions: int, timeout: float) -> None:
        super().__init__(model)
        self._url, self._timeout = server_address(url), timeout
        self._top, self._positions = min(top, model.extent.vocab_size), positions
        self._sample: Sample | None = None
        facts = self._ask(_Models, "/v1/models").data[0].meta
        if (facts.n_vocab, facts.n_embd) != (model.extent.vocab_size, model.extent.width):
            raise InputError(
                f"{self._url} serves another model than {model.path}: "
                f"it has {facts.n_vocab} tokens and width {facts.n_embd}"
            )
        # It needs room for the token that it generates, and stops one short of its context.
        self.max_tokens = self._ask(_Properties, "/props").default_generation_settings.n_ctx - 2
        self._letter = self._ask(_Tokens, "/tokenize", {"content": "a"}).tokens[-1]

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return (self.model.graph.output,)

    def precision(self, tap: str) -> Precision:
        """Its cache is float16 by default, and on a GPU so are its products with float32 weights."""
        precision = ggml_precision(self.model, tap, "F16")
        return "float16" if precision == "float32" and isinstance(self.model.graph[tap].op, Product) else precision

    def logits_sample(self) -> Sample | None:
        return self._sample

    def limits(self) -> list[str]:
        if "logits" not in self.model.graph:
            return ["The server's tokenizer: it was sent token ids."]
        return [
            f"All but the server's {self._top} likeliest tokens, at up to {self._positions} positions of a prompt.",
            "The server's tokenizer, chat template and sampling: it was sent token ids.",
        ]

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        if "logits" not in self.model.graph:
            request = {"content": [int(token) for token in token_ids], "embd_normalize": -1}
            (vector,) = self._ask(RootModel[tuple[_Embedding]], "/embedding", request).root[0].embedding
            if len(vector) != self.model.extent.width:
                raise InputError(
                    f"{self._url} gave a vector of {len(vector)} values, and not of {self.model.extent.width}"
                )
            visit("pooled", np.array([vector], np.float32))
            return
        count, first = len(token_ids), self._positions // 2
        spread = np.linspace(count - 1, min(first, count - 1), self._positions - first).round().astype(int)
        positions = np.union1d(np.arange(min(first, count)), spread)
        rows = [self._likeliest(token_ids[: position + 1], fresh=not index) for index, position in enumerate(positions)]
        self._sample = Sample(positions, np.array([[each.id for each in row] for row in rows]))
        visit("logits", np.array([[each.logprob for each in row] for row in rows], np.float32))

    def _likeliest(self, token_ids: Sequence[int], fresh: bool) -> list[_Candidate]:
        request = {
            "prompt": [int(token) for token in token_ids],
            "n_predict": 1,
            "n_probs": self._top,
            "post_sampling_probs": False,
            "cache_prompt": not fresh,
            "temperature": 0,
            # It reports nothing with a token that is half a character. The bias does not reach the probabilities.
            "logit_bias": [[self._letter, 1e4]],
        }
        answer = self._ask(_Completion, "/completion", request)
        top = answer.completion_probabilities[0].top_logprobs
        fitting = len(top) == self._top and max(each.id for each in top) < self.model.extent.vocab_size
        if answer.tokens_evaluated != len(token_ids) or not fitting:
            raise InputError(f"{self._url} did not give {self._top} log-probabilities for {len(token_ids)} tokens")
        return top

    def _ask(self, schema: type[Schema], route: str, body: dict[str, Any] | None = None) -> Schema:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self._url + route, data, {"Content-Type": "application/json"})
        try:
            with urlopen(request, timeout=self._timeout) as response:
                answer = json.loads(response.read(_MAX_ANSWER_BYTES))
        except HTTPError as error:
            with error:
                said = error.read(300).decode(errors="replace")
            raise InputError(f"{self._url}{route} answered {error.code}: {said}") from error
        except (OSError, HTTPException) as error:
            raise InputError(f"{self._url} did not answer: {getattr(error, 'reason', error)}") from error
        except ValueError as error:
            raise InputError(f"{self._url}{route} did not answer in JSON; is it a llama-server?") from error
        return validated(schema, answer, f"{self._url}{route} did not answer as a llama-server does")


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
