"""llama.cpp's own server, which takes ids and gives the likeliest tokens after a prompt."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from logitproof.engines.servers.adapter import (
    LIKE_GGML,
    Completion,
    Listing,
    ServedSizes,
    Server,
    TokenIds,
    chat_request,
)
from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.formats.validation import validated

OTHER_JINJA = "use a newer llama.cpp, or rewrite that part of the template in a way that both engines render alike."


class _Slot(BaseModel):
    n_ctx: int = Field(gt=2)


class Properties(BaseModel):
    default_generation_settings: _Slot
    chat_template: str = ""
    build_info: str = ""


class _Rendered(BaseModel):
    prompt: str


class _LikelyToken(BaseModel):
    id: NonNegativeInt
    logprob: float | None


class _GeneratedToken(BaseModel):
    id: int
    top_logprobs: list[_LikelyToken] = []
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


class LlamaServer(Server):
    kind = "llama-server"
    is_llamacpp = takes_ids = names_tokens_by_id = gives_replies = can_tokenize = embeds = takes_chat_variables = True
    formats, may_run_source = ("gguf",), False
    rounding = LIKE_GGML

    tokenizer_remedy = "Start it without overriding the file's tokenizer keys, or use a newer build of llama.cpp."
    stops_remedy = "Start it without --ignore-eos or overrides of the file's tokenizer keys, or use a newer build."

    def start(self, path: Path, top: int) -> None:
        own, connection = self._chosen(path), self.connection
        # Only a server that loads its models on demand gives a status.
        self.model, self.top = own.id if own.status or len(self.listed) > 1 else None, top
        properties = connection.ask(Properties, f"/props?{urlencode({'model': own.id})}" if self.model else "/props")
        self.chat_template, self.context = properties.chat_template, properties.default_generation_settings.n_ctx
        self.version = properties.build_info.partition("-")[0]
        # A model's sizes are known once it is loaded, which the last request has seen to.
        listed = [own] if own.meta else connection.ask(Listing, "/v1/models").data or []
        if meta := next((each.meta for each in listed if each.id == own.id), None):
            self.sizes = validated(ServedSizes, meta, f"{connection.url}/v1/models")

    def complete(self, prompt: Sequence[int] | str, count: int = 1, *, fresh: bool = False) -> Completion:
        request = {
            "prompt": prompt,
            "n_predict": count,
            "n_probs": self.top,
            "post_sampling_probs": False,
            "cache_prompt": not fresh,
            # It reports nothing with a token that is half a character. The bias does not reach the probabilities.
            **_choosing(self._letter),
        }
        answer = self._post(_Completion, "/completion", request)
        generated = answer.completion_probabilities[:count]
        rows = [[(each.id, each.logprob) for each in token.top_logprobs] for token in generated]
        if len(rows) != count or len(rows[0]) != self.top or any(len(row) not in (0, self.top) for row in rows):
            raise InputError(f"{self.connection.url} did not give {self.top} log-probabilities for each token")
        return Completion(answer.tokens_evaluated, rows, [each.id for each in generated])

    def embed(self, token_ids: Sequence[int]) -> Sequence[float | None]:
        request = {"content": token_ids, "embd_normalize": -1}
        return self._post(RootModel[tuple[_Embedding]], "/embedding", request).root[0].embedding[0]

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self._post(TokenIds, "/tokenize", {"content": text, "add_special": add_special}).tokens

    def takes_chat(self, chat: Prompt) -> bool:
        return True

    def render(self, chat: Prompt) -> str | None:
        rendered = self._post_if_known(_Rendered, "/apply-template", chat_request(chat))
        return rendered.prompt if rendered else None

    def template_remedy(self, template: str) -> str:
        if self.chat_template.strip() != template.strip():
            return "Start it without --chat-template or --chat-template-file."
        return f"Start it with --jinja and without --chat-template-kwargs. If it was, {OTHER_JINJA}"

    def stops_at(self, token: int) -> bool:
        return self._generate(token).stop_type == "eos"

    def listed_stops(self) -> set[int]:
        """Returns the tokens that the server bars when it is told to ignore EOS."""
        biases = self._generate(self._letter, ignore_eos=True).generation_settings.logit_bias
        return {each.token for each in biases if each.bias is None}

    @cached_property
    def _letter(self) -> int:
        """Returns a token that is a whole character, which the server can be made to generate."""
        return [0, *self.encode("a", add_special=False)][-1]

    def _generate(self, token: int, **options: Any) -> _Ending:
        return self._post(_Ending, "/completion", {"prompt": [token], "n_predict": 1, **_choosing(token), **options})


def _choosing(token: int) -> dict[str, Any]:
    """Returns the sampling options with which a server can only generate this token."""
    return {"samplers": ["temperature"], "temperature": 0, "logit_bias": [[token, 1e4]]}
