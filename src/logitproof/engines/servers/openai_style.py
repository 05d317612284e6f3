"""Any server with OpenAI's completions API. What it gives is found by trying, from the most to the least."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field, NonNegativeInt

from logitproof.engines.servers.adapter import Completion, HalfCharacter, Rendering, Server, TopTokens, chat_request
from logitproof.engines.servers.connection import ServerRefusal, StrangeAnswer
from logitproof.formats.prompts import Prompt
from logitproof.formats.validation import Schema

TRIAL_IDS, TRIAL_TEXT = (3, 1, 2), "One, two"
# OpenAI's own limits are 20 for a chat and 5 for a completion.
_USUAL_LIMITS = (20, 5)
_DRAWS = 16


class _Alternative(BaseModel):
    id: NonNegativeInt | None = None
    token: str | None = None
    logprob: float | None = None


class PredictedToken(BaseModel):
    top_logprobs: list[_Alternative] = []

    def likeliest(self) -> TopTokens:
        return [((each.token or "") if each.id is None else each.id, each.logprob) for each in self.top_logprobs]


class _Logprobs(BaseModel):
    """A completion has the first two entries, but some servers give it a chat's `content`."""

    tokens: list[Any] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[PredictedToken] | None = None


class _CompletionChoice(BaseModel):
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int


class _Counted(BaseModel):
    usage: _Usage


class Answer(_Counted):
    choices: list[_CompletionChoice] = Field(min_length=1)
    system_fingerprint: str | None = None


class OpenAIStyleServer(Server):
    kind = "an OpenAI-style server"
    sampling: ClassVar[dict[str, Any]] = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
    """These leave the log-probabilities as they are, even if the server takes them after sampling."""
    is_known: ClassVar[bool] = False
    """An unknown server may have no route for chats, and may ignore `logit_bias` without saying so."""

    def start(self, path: Path, top: int) -> None:
        own, said = self._chosen(path), ""
        self.model, self.context = own.id, own.max_model_len
        self.rounding = replace(self.rounding, like_ggml=path.is_file())
        limits = dict.fromkeys(min(top, each) for each in (top, *_USUAL_LIMITS))
        for self.takes_ids, self.top in product((True, False), limits):
            try:
                answer = self.complete(TRIAL_IDS if self.takes_ids else TRIAL_TEXT)
            except (ServerRefusal, StrangeAnswer, HalfCharacter) as error:
                said = f" It was last asked for {self.top}, and {error}"
                continue
            if any(answer.rows) and (not self.takes_ids or answer.prompt_tokens == len(TRIAL_IDS)):
                with suppress(ServerRefusal, StrangeAnswer, HalfCharacter):
                    self.scores_prompts = self.takes_ids and len(self.score(TRIAL_IDS).rows) == len(TRIAL_IDS)
                return
            said = ""
        self.lacks = (
            "it gives no log-probabilities. It must answer /v1/completions with `top_logprobs` and a `usage` when a "
            f"request sets `logprobs`; look for an option of the server that turns those on.{said}"
        )

    def complete(self, prompt: Sequence[int] | str, count: int = 1, *, fresh: bool = False) -> Completion:
        answer = self._read(self._completion(prompt, max_tokens=count, **self._asking_for_logprobs()))
        # Some servers report nothing with a token that is EOS or half a character.
        return answer if answer.rows else replace(answer, rows=[()])

    def score(self, token_ids: Sequence[int]) -> Completion:
        whole = self._read(self._completion(token_ids, echo=True, **self._asking_for_logprobs()))
        # Nothing predicts the first token. A server that has a row there counts its rows in another way.
        return Completion(whole.prompt_tokens, () if any(whole.rows[:1]) else whole.rows[1:])

    def count_tokens(self, text: str) -> int:
        return self._completion(text, temperature=2).usage.prompt_tokens

    def render(self, chat: Prompt) -> Rendering | None:
        post = self._post if self.is_known else self._post_if_known
        answer = post(_Counted, "/v1/chat/completions", chat_request(chat) | {"max_tokens": 1, "temperature": 2})
        return answer.usage.prompt_tokens if answer else None

    def stops_at(self, token: int) -> bool | None:
        if not self.is_known:
            return None
        answer = self._completion(TRIAL_TEXT, temperature=0, logit_bias={str(token): 100}, max_tokens=2)
        return answer.choices[0].finish_reason == "stop"

    def _asking_for_logprobs(self) -> dict[str, Any]:
        return {"logprobs": self.top}

    def _completion(self, prompt: Sequence[int] | str, **options: Any) -> Answer:
        return self._post(Answer, "/v1/completions", {"prompt": prompt, "max_tokens": 1} | self.sampling | options)

    def _post(self, schema: type[Schema], route: str, body: dict[str, Any]) -> Schema:
        """A llama-server behind a gateway fails when it draws half a character, which the next draw may not be."""
        for _ in range(_DRAWS):
            try:
                return super()._post(schema, route, body)
            except ServerRefusal as refusal:
                if "Failed to parse input" not in refusal.said:
                    raise
        raise HalfCharacter(
            f"{self.connection.url}{route} fails on each token that it draws, which is half a character"
        )

    def _read(self, answer: Answer) -> Completion:
        given = answer.choices[0].logprobs or _Logprobs()
        rows: list[TopTokens] = [
            [(self._token(text), value) for text, value in (row or {}).items()] for row in given.top_logprobs or ()
        ]
        rows = rows or [each.likeliest() for each in given.content or ()]
        reply = [token for text in given.tokens if isinstance(token := self._token(str(text)), int)]
        return Completion(answer.usage.prompt_tokens, rows, reply)

    def _token(self, text: str) -> int | str:
        by_id = re.fullmatch(r"token_id:(\d{1,9})", text) if self.names_tokens_by_id else None
        return int(by_id[1]) if by_id else text
