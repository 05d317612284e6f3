"""Ollama, which takes only text and names tokens by their text, and which can be made to load any model."""

import math
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from logitproof.engines.servers.adapter import LIKE_GGML, Completion, Listed, ServedSizes, Server, chat_request
from logitproof.engines.servers.connection import ServerRefusal
from logitproof.engines.servers.openai_style import TRIAL_TEXT, PredictedToken
from logitproof.errors import EngineError, LoadError
from logitproof.formats.hashes import content_hash
from logitproof.formats.prompts import Prompt
from logitproof.formats.tensor_types import TYPE_BY_NAME
from logitproof.formats.validation import Schema

_MOST_ALTERNATIVES, _SEEDS = 20, 16
# The log-probabilities are those of the raw logits, whatever the sampling.
_ANY_LIKELY_TOKEN = {"temperature": 100, "top_k": 100, "top_p": 1, "min_p": 0, "stop": []}
_OF_A_CHECKPOINT = ("*.safetensors", "*.json", "tokenizer.model")
"""`ollama create` sends these files of a folder."""
_CRASH = re.compile(r"panic|signal|SIG[A-Z]+|GGML_ASSERT|exit status|EOF|unexpectedly stopped|internal error")
_OVERLOAD = re.compile(r"requires more system memory|timed out waiting")


class _RawCompletion(BaseModel):
    prompt_eval_count: int = 0
    logprobs: list[PredictedToken] = []


class _ShownTensor(BaseModel):
    name: str
    type: str
    shape: list[int]


class _Shown(BaseModel):
    modelfile: str = ""
    tensors: list[_ShownTensor] = []


class _Loaded(BaseModel):
    name: str
    context_length: int | None = None


class _Running(BaseModel):
    models: list[_Loaded] = []


class _Debug(BaseModel):
    rendered_template: str


class _RenderedChat(BaseModel):
    debug: _Debug | None = Field(None, alias="_debug_info")


class OllamaServer(Server):
    kind = "Ollama"
    formats, may_run_source = ("gguf", "checkpoint"), False
    rounding = LIKE_GGML
    crash_statuses = (HTTPStatus.INTERNAL_SERVER_ERROR,)

    tokenizer_remedy = (
        "If `ollama create` converted a checkpoint, give it a GGUF from llama.cpp's converter instead. "
        "If it was given this file, report the difference to Ollama."
    )

    def start(self, path: Path, top: int) -> None:
        self.model, self.top = self._chosen(path).id, min(top, _MOST_ALTERNATIVES)
        self.sizes = _sizes((shown := self._post(_Shown, "/api/show", {})).tensors)
        layers = re.findall(r"^(?:FROM|ADAPTER) .*sha256-(\w+)$", shown.modelfile, re.MULTILINE)
        self.has_this_file = path.is_file() and layers == [content_hash(path)]
        if not any(self.complete(TRIAL_TEXT).rows):
            self.lacks = "it gives no log-probabilities. Ollama has them from 0.12.11 on, for models that run locally."
        running = self.connection.ask(_Running, "/api/ps").models
        self.context = next((each.context_length for each in running if each.name == self.model), None)

    def complete(self, prompt: Sequence[int] | str, count: int = 1, *, fresh: bool = False) -> Completion:
        """It reports nothing with a token that is EOS or half a character, so it is made to draw another."""
        for seed in range(1, _SEEDS + 1):
            if (answer := self._generate(prompt, seed, logprobs=True, top_logprobs=self.top)).logprobs:
                break
        return Completion(answer.prompt_eval_count, [each.likeliest() for each in answer.logprobs])

    def count_tokens(self, text: str) -> int:
        return self._generate(text).prompt_eval_count

    def render(self, chat: Prompt) -> str | None:
        request = chat_request(chat) | {"_debug_render_only": True, "max_tokens": 1}
        debug = self._post(_RenderedChat, "/v1/chat/completions", request).debug
        return debug.rendered_template if debug else None

    def template_remedy(self, template: str) -> str:
        return (
            "Ollama runs a template of its own in place of the model's. Create the model again, with a TEMPLATE in its "
            "Modelfile that writes the same prompt, and any default system prompt as its SYSTEM."
        )

    @contextmanager
    def serving(self, path: Path) -> Iterator[str]:
        """Creates a model under a random name, which no other has. A checkpoint goes through Ollama's converter."""
        self.model, send = f"logitproof-{secrets.token_hex(12)}:latest", self.connection.send
        paths = sorted(each for pattern in _OF_A_CHECKPOINT for each in path.glob(pattern)) if path.is_dir() else [path]
        files = {each.name if path.is_dir() else "model.gguf": self._upload(each) for each in paths}
        try:
            try:
                # On a small model, several threads mostly wait for each other.
                request = {"model": self.model, "files": files, "parameters": {"num_thread": 1}, "stream": False}
                with _noting_temporary_refusals():
                    send("POST", "/api/create", request)
                self._generate(TRIAL_TEXT)
            except ServerRefusal as refusal:
                if refusal.is_temporary:
                    raise
                # Its runner also ends with a panic once llama.cpp has turned a file down.
                if _CRASH.search(refusal.said) and "error loading model" not in refusal.said:
                    raise EngineError(f"Ollama crashes on it: {refusal.said[:300]}") from refusal
                raise LoadError(f"Ollama refuses it: {refusal.said[:300]}") from refusal
            yield self.model
        finally:
            with suppress(ServerRefusal):
                # Deleting a model does not unload it.
                send("POST", "/api/generate", {"model": self.model, "keep_alive": 0})
            with suppress(ServerRefusal):
                send("DELETE", "/api/delete", {"model": self.model})

    def _post(self, schema: type[Schema], route: str, body: dict[str, Any]) -> Schema:
        with _noting_temporary_refusals():
            return super()._post(schema, route, body)

    def _upload(self, path: Path) -> str:
        route = f"/api/blobs/{(digest := f'sha256:{content_hash(path)}')}"
        try:
            # It would hang up in the middle of a file that it has.
            self.connection.send("HEAD", route)
        except ServerRefusal:
            self.connection.send("POST", route, path)
        return digest

    def _named(self, *names: str) -> list[Listed]:
        """As for Ollama, a name without a tag means `latest`, and case does not matter."""
        wanted = {spelling.lower() for name in names for spelling in (name, f"{name}:latest")}
        return [each for each in self.listed if each.id.lower() in wanted]

    def _generate(self, text: Sequence[int] | str, seed: int = 1, **request: Any) -> _RawCompletion:
        options = _ANY_LIKELY_TOKEN | {"num_predict": 1, "seed": seed}
        request |= {"prompt": text, "raw": True, "stream": False, "options": options}
        return self._post(_RawCompletion, "/api/generate", request)


@contextmanager
def _noting_temporary_refusals() -> Iterator[None]:
    """It answers 404 for a model that it has, if another client deletes one at that moment."""
    try:
        yield
    except ServerRefusal as refusal:
        refusal.is_temporary |= refusal.status == HTTPStatus.NOT_FOUND or bool(_OVERLOAD.search(refusal.said))
        raise


def _sizes(tensors: Sequence[_ShownTensor]) -> ServedSizes | None:
    embedding = next((each.shape for each in tensors if each.name == "token_embd.weight"), [])
    if len(embedding) != 2:
        return None
    counts, types = [math.prod(each.shape) for each in tensors], [TYPE_BY_NAME.get(each.type) for each in tensors]
    sizes = [count // kind.block * kind.block_bytes for count, kind in zip(counts, types, strict=True) if kind]
    size = sum(sizes) if all(types) else None
    return ServedSizes(n_vocab=embedding[1], n_embd=embedding[0], n_params=sum(counts), size=size)
