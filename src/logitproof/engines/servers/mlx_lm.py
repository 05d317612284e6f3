"""mlx_lm.server, which takes only text, and loads whichever checkpoint a request names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from logitproof.engines.rounding import Rounding
from logitproof.engines.servers.adapter import IN_BFLOAT16, Listed
from logitproof.engines.servers.connection import Connection, HungUp, ServerRefusal, StrangeAnswer
from logitproof.engines.servers.openai_style import TRIAL_TEXT, OpenAIStyleServer
from logitproof.errors import EngineError, InputError, LoadError
from logitproof.formats.stored import Array
from logitproof.formats.validation import Schema

_MOST_ALTERNATIVES = 11


class _Health(BaseModel):
    status: str


class MlxServer(OpenAIStyleServer):
    kind = "mlx-lm"
    is_known = takes_switches = names_tokens_by_id = rounds_its_answers = True
    # It answers 404 for any error before it generates, and once an error has ended its generating thread.
    crash_statuses = (HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)

    @staticmethod
    def answers(connection: Connection, listed: Sequence[Listed]) -> bool:
        """Says whether the server that has just listed its models is this one, which names no owner of them."""
        if not connection.software.startswith("BaseHTTP") or any(each.owned_by for each in listed):
            return False
        try:
            return bool(connection.ask(_Health, "/health"))
        except (ServerRefusal, StrangeAnswer) as error:
            if isinstance(error, ServerRefusal) and error.status == HTTPStatus.SERVICE_UNAVAILABLE:
                problem = f"{connection.url} has stopped generating after an error, which its log has; start it again"
                raise InputError(problem) from error
            return False

    def start(self, path: Path, top: int) -> None:
        """Without a name it keeps the model that it was started with. Its list is that of the Hub's cache."""
        self.top, self.has_this_file = min(top, _MOST_ALTERNATIVES), self.model == str(path.absolute())
        answer = self._completion(TRIAL_TEXT, **self._asking_for_logprobs())
        self.version = (answer.system_fingerprint or "").partition("-")[0]
        values = np.array([value for row in self._read(answer).rows for _, value in row], np.float32)
        if not values.size:
            self.lacks = "it gives no `top_logprobs` by id. Use a newer mlx-lm."
        self.rounding = _rounding_of(values)

    @contextmanager
    def serving(self, path: Path) -> Iterator[str]:
        if not path.is_dir():
            raise LoadError("mlx-lm loads checkpoints, and no GGUF")
        self.model = str(path.absolute())
        try:
            # With a seed it runs the request by itself, and survives an error in the model.
            self._completion(TRIAL_TEXT, seed=0)
        except ServerRefusal as refusal:
            if refusal.is_temporary:
                raise
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise EngineError(f"mlx-lm crashes on it: {refusal.said[:300]}") from refusal
            raise LoadError(f"mlx-lm refuses it: {refusal.said[:300]}") from refusal
        yield self.model

    def _post(self, schema: type[Schema], route: str, body: dict[str, Any]) -> Schema:
        try:
            return super()._post(schema, route, body)
        except HungUp as error:
            said = "it hung up while it generated, and its log has the error"
            raise ServerRefusal(self.connection.url + route, HTTPStatus.INTERNAL_SERVER_ERROR, said) from error

    def _asking_for_logprobs(self) -> dict[str, Any]:
        return {"logprobs": True, "top_logprobs": self.top}


def _rounding_of(logprobs: Array) -> Rounding:
    """It computes in the type of the model's weights, and that shows in the bits of its answers."""
    if not (logprobs.view(np.uint32) & 0xFFFF).any():
        return IN_BFLOAT16
    if (logprobs.astype(np.float16) == logprobs).all():
        return Rounding(everywhere="float16", cache_type="f16")
    return Rounding()
