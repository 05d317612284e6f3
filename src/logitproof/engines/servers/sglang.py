"""SGLang, which scores a whole prompt of ids through its own /generate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from logitproof.engines.servers.adapter import Completion, TopTokens, Version
from logitproof.engines.servers.openai_style import TRIAL_TEXT
from logitproof.engines.servers.tokenizing import TokenizingServer

_Scored = tuple[float | None, NonNegativeInt, Any]
"""A log-probability, the token's id, and its text if that was asked for."""
# Greedy sampling leaves the log-probabilities as they are.
_SAMPLING = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}


class _Details(BaseModel):
    prompt_tokens: int
    input_top_logprobs: list[list[_Scored] | None] = []
    output_top_logprobs: list[list[_Scored] | None] = []
    output_token_logprobs: list[_Scored] = []


class _Generated(BaseModel):
    meta_info: _Details


class SglangServer(TokenizingServer):
    kind = "SGLang"

    def start(self, path: Path, top: int) -> None:
        own, told = self._chosen(path), self.connection.ask_if_offered(Version, "/server_info")
        self.model, self.context, self.top = own.id, own.max_model_len, top
        self.version, self.can_tokenize = told.version if told else "", self._tokenizes(prompt=TRIAL_TEXT)

    def complete(self, prompt: Sequence[int] | str, count: int = 1, *, fresh: bool = False) -> Completion:
        given = self._generate(prompt, count)
        reply = [token for _, token, _ in given.output_token_logprobs]
        return Completion(given.prompt_tokens, _rows(given.output_top_logprobs), reply)

    def score(self, token_ids: Sequence[int]) -> Completion:
        given = self._generate(token_ids, 1, logprob_start_len=0)
        # Nothing predicts the first token, so the first entry is null.
        return Completion(given.prompt_tokens, _rows(given.input_top_logprobs[1:] + given.output_top_logprobs))

    def template_remedy(self, template: str) -> str:
        return "Start it without --chat-template or another --tokenizer-path."

    def _generate(self, prompt: Sequence[int] | str, count: int, **options: Any) -> _Details:
        request = {
            "input_ids": prompt,
            "sampling_params": _SAMPLING | {"max_new_tokens": count},
            "return_logprob": True,
            "top_logprobs_num": self.top,
        }
        return self.connection.ask(_Generated, "/generate", request | options).meta_info


def _rows(given: Sequence[Sequence[_Scored] | None]) -> list[TopTokens]:
    return [[(token, value) for value, token, _ in row or ()] for row in given]
