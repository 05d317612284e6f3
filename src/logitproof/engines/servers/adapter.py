"""States what a server can give. Each default describes a server that lacks that ability."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from logitproof.engines.rounding import Rounding
from logitproof.engines.servers.connection import Connection, ServerRefusal
from logitproof.errors import EngineError, InputError, LoadError
from logitproof.formats.prompts import Prompt
from logitproof.formats.validation import Schema
from logitproof.model.chat import in_openai_form

TopTokens = Sequence[tuple[int | str, float | None]]
"""The likeliest tokens at one position in any order, each by its id or its text. JSON has null in place of NaN."""
Rendering = str | list[int] | int
"""The prompt that a server makes of a chat: its text, its ids, or only the count of those."""

# ggml's cache is float16 by default, and on a GPU so are its products with float32 weights.
LIKE_GGML = Rounding(like_ggml=True, products="float16", cache_type="f16", flash_attention=True)
IN_BFLOAT16 = Rounding(everywhere="bfloat16", cache_type="bf16")
_MOST_NAMED = 8


class ServedSizes(BaseModel):
    n_vocab: int
    n_embd: int
    n_params: int | None = None
    size: int | None = None
    """The bytes of all tensors."""


class Listed(BaseModel):
    """One of the models in the answer of /v1/models."""

    id: str
    aliases: list[str] = []
    owned_by: str | None = None
    max_model_len: int | None = None
    meta: Any = None
    status: Any = None


class Listing(BaseModel):
    data: list[Listed] | None


class TokenIds(BaseModel):
    tokens: list[int]


class Version(BaseModel):
    version: str


@dataclass(frozen=True)
class Completion:
    prompt_tokens: int
    rows: Sequence[TopTokens]
    """The prediction of each generated token, which is empty where the server withheld it."""
    reply: Sequence[int] = ()
    """The generated tokens, if the server `gives_replies`."""


class HalfCharacter(InputError):
    """The server gives no answer here, because the token that it generates is part of a character."""


class Server(ABC):
    kind: ClassVar[str]
    version = ""

    formats: ClassVar[tuple[str, ...]] = ("checkpoint",)
    """The forms in which it is usually given a model."""
    is_llamacpp: ClassVar[bool] = False
    may_run_source: ClassVar[bool] = True
    """It loads checkpoints as they are, so its weights may be the source's and not the file's."""
    rounding = IN_BFLOAT16
    rounds_its_answers = False
    """Its log-probabilities, and the sum that normalizes them, are of the type that it computes in."""

    takes_ids = False
    names_tokens_by_id: ClassVar[bool] = False
    scores_prompts = False
    """One request gives its predictions at every position of a prompt."""
    gives_replies = False
    """It generates several tokens in one request, and names them by id."""
    can_tokenize = False
    """Without that, it tells only how many tokens a text has."""
    embeds: ClassVar[bool] = False
    top = 0
    """The count of likeliest tokens that it gives at a position."""
    lacks = ""
    """Says why it gives too little for a verdict on its predictions, and what would turn that on."""
    crash_statuses: ClassVar[tuple[int, ...]] = ()
    """It answers with these when computing a prediction has failed, and for no fault of ours or of other clients."""

    context: int | None = None
    sizes: ServedSizes | None = None
    has_this_file = False
    """It has named the very file or checkpoint that `start` was given, by its hash or its path."""
    chat_template = ""
    """Its Jinja template, if it tells that."""
    takes_switches: ClassVar[bool] = False
    """It is known to pass `chat_template_kwargs` on to the template."""
    takes_chat_variables: ClassVar[bool] = False
    """A request can set the template's `messages`, so a chat can reach the template unchanged."""

    tokenizer_remedy = "Serve the model with its own tokenizer files, unchanged, or report this to the server's makers."
    stops_remedy = "Serve the model with its own generation_config.json, and without an option that ignores EOS."

    def __init__(self, connection: Connection, listed: Sequence[Listed] = (), model: str | None = None) -> None:
        """`model` is the name that the user gave, if any."""
        self.connection, self.listed, self.model = connection, listed, model

    @property
    def title(self) -> str:
        return f"{self.kind} {self.version}" if re.fullmatch(r"[\w.+-]{1,40}", self.version) else self.kind

    @abstractmethod
    def start(self, path: Path, top: int) -> None:
        """Chooses the model for that file or checkpoint, and finds out what it gives, up to `top` tokens a position."""

    @abstractmethod
    def complete(self, prompt: Sequence[int] | str, count: int = 1, *, fresh: bool = False) -> Completion:
        """Generates `count` tokens. If it can, a `fresh` request takes nothing from the cache of earlier ones."""

    def score(self, token_ids: Sequence[int]) -> Completion:
        """Returns the prediction after each token of the prompt, if it `scores_prompts`."""
        raise NotImplementedError

    def embed(self, token_ids: Sequence[int]) -> Sequence[float | None]:
        """Returns an encoder's pooled vector, not normalized, if it `embeds`."""
        raise NotImplementedError

    def encode(self, text: str, add_special: bool) -> list[int]:
        """Returns the ids of a text, if it `can_tokenize`."""
        raise NotImplementedError

    def count_tokens(self, text: str) -> int:
        return self.complete(text).prompt_tokens

    def takes_chat(self, chat: Prompt) -> bool:
        """Says whether the chat has one right prompt in this server. Each joins a message's parts in its own way."""
        has_parts = any(isinstance(each.content, list) for each in chat.messages or ())
        return not has_parts and (self.takes_switches or not chat.chat_template_kwargs)

    @abstractmethod
    def render(self, chat: Prompt) -> Rendering | None:
        """Returns the prompt that it makes of a chat, or None if it shows none. It may raise ServerRefusal."""

    def template_remedy(self, template: str) -> str:
        """Says what to do if it does not render this template as transformers does."""
        return "Serve the model with its own chat template, or render chats in the caller and send the text."

    def stops_at(self, token: int) -> bool | None:
        """Makes it choose the token, and returns whether that ended its reply."""
        return None

    def listed_stops(self) -> set[int]:
        """Returns all tokens that end its replies, or none if it does not tell."""
        return set()

    @contextmanager
    def serving(self, path: Path) -> Iterator[str]:
        """Makes it load a GGUF or a checkpoint if it can, yields the model's name there, and then removes it.

        It raises LoadError if the server does not take the model, and another EngineError if it crashes on it.
        """
        if not (found := self._named(path.name, path.stem)):
            raise LoadError(
                f"{self.title} does not serve {path.name}, and cannot be told to load a model as Ollama and mlx-lm "
                "can; start it on that one"
            )
        yield found[0].id

    @contextmanager
    def catching_a_crash(self) -> Iterator[None]:
        """Turns an answer with one of the `crash_statuses` into an EngineError, which is the server's own fault."""
        try:
            yield
        except ServerRefusal as refusal:
            if refusal.is_temporary or refusal.status not in self.crash_statuses:
                raise
            raise EngineError(f"the server fails: {refusal.said[:300]}") from refusal

    def _chosen(self, path: Path) -> Listed:
        """Returns the model that was named, or else the only one, or else the one that is named like the file."""
        url, chosen = self.connection.url, self._named(self.model) if self.model else self._named(path.name, path.stem)
        if not self.listed:
            raise InputError(f"{url} serves no model")
        if not chosen and (self.model or len(self.listed) > 1):
            names = ", ".join(each.id for each in self.listed[:_MOST_NAMED])
            raise InputError(f"{url} serves {names}; name one after the address, as in {url}#{self.listed[0].id}")
        return (chosen or self.listed)[0]

    def _named(self, *names: str) -> list[Listed]:
        """Returns the models of these names, or else those whose path or repository ends in one."""
        exact = [each for each in self.listed if not {each.id, *each.aliases}.isdisjoint(names)]
        return exact or [each for each in self.listed if each.id.rstrip("/").rpartition("/")[2] in names]

    def _post(self, schema: type[Schema], route: str, body: dict[str, Any]) -> Schema:
        return self.connection.ask(schema, route, body | ({"model": self.model} if self.model else {}))

    def _post_if_known(self, schema: type[Schema], route: str, body: dict[str, Any]) -> Schema | None:
        """Returns None if the server does not have that route."""
        try:
            return self._post(schema, route, body)
        except ServerRefusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            return None


def chat_request(chat: Prompt) -> dict[str, Any]:
    """Returns the chat as OpenAI-style servers take it."""
    optional = {"tools": chat.tools, "chat_template_kwargs": chat.chat_template_kwargs}
    return {"messages": in_openai_form(chat)} | {key: value for key, value in optional.items() if value}
