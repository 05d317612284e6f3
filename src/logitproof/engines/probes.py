"""Turns prompts into the token ids that a check runs."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.files import sha256_text
from logitproof.formats.prompts import HOW_TO_SPLIT, Prompt, read_prompts
from logitproof.locations import PROMPTS, user_path
from logitproof.model.chat import render_chat
from logitproof.model.model import ModelFiles
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.tokenizer import Tokenizer

DEFAULT_PROBES = PROMPTS / "probes.jsonl"
TOKENIZER_PROBES = PROMPTS / "tokenizer.jsonl"
CHAT_PROBES = PROMPTS / "chats.jsonl"
_MOST_SPREAD_IDS = 512
_GOLDEN_RATIO = 1.618033988749895


@dataclass
class Probes:
    prompts: list[Prompt]
    token_ids: dict[str, list[int]] = field(default_factory=dict)
    """Each prompt's ids, by its name."""
    left_out: list[str] = field(default_factory=list)
    """What was cut or skipped of the built-in probes."""
    identities: list[dict[str, Any]] = field(default_factory=list)
    users_own: bool = False
    room: int = 0
    """The most tokens that a prompt was allowed."""
    path: Path = DEFAULT_PROBES

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids in self.token_ids.values())

    @property
    def longest(self) -> int:
        return max(map(len, self.token_ids.values()), default=0)

    @property
    def described(self) -> str:
        count = len(self.token_ids)
        return f"{count} {'prompt' if count == 1 else 'prompts'} ({self.tokens:,} tokens)"

    def with_ids(self, prompts: Mapping[str, list[int]]) -> "Probes":
        """Returns these probes and some more prompts, which are given as token ids."""
        identities = [identity(Prompt(name, "", token_ids=ids), None, ids) for name, ids in prompts.items()]
        return replace(self, token_ids={**self.token_ids, **prompts}, identities=self.identities + identities)


def tokenizer_probes() -> list[Prompt]:
    """Returns the texts and chats that are only tokenized, and never run."""
    return [*read_prompts(TOKENIZER_PROBES), *read_prompts(CHAT_PROBES)]


def prompt_file(setting: str | None) -> Path:
    return DEFAULT_PROBES if setting is None else user_path(setting)


def contrast_file(name: str) -> Path:
    shipped = {path.stem: path for path in (PROMPTS / "contrasts").glob("*.txt")}
    return shipped.get(name) or user_path(name)


def load_probes(
    setting: str | None,
    model: ModelFiles,
    source: ModelFiles | None,
    max_tokens: int,
    get_tokenizer: Callable[[], Tokenizer | None] | None = None,
) -> Probes:
    """Reads and tokenizes the prompts. Built-in ones are cut to fit, and a user's that does not fit is refused.

    A caller that needs the tokenizer too passes `get_tokenizer`, because opening one takes most of a second.
    """
    path, built_in = prompt_file(setting), setting is None
    room = min(max_tokens, model.extent.context_length, (source or model).extent.context_length)
    probes = Probes(read_prompts(path), users_own=not built_in, room=room, path=path)
    with ExitStack() as stack:
        needs_text = any(prompt.token_ids is None for prompt in probes.prompts)
        get_tokenizer = get_tokenizer or partial(open_tokenizer, model, source, stack)
        tokenizer = get_tokenizer() if needs_text else None
        if built_in and tokenizer is None:
            ids = spread_ids(model.extent.vocab_size, min(room, _MOST_SPREAD_IDS))
            probes.prompts = [Prompt("spread ids", "", token_ids=ids)]
            probes.left_out.append("The built-in texts: the model has no tokenizer, so it was given plain ids.")
        for prompt in probes.prompts:
            try:
                rendered, ids = encode(prompt, tokenizer)
            except InputError as error:
                if not (built_in and prompt.messages):
                    raise InputError(f"{path}, {prompt.name}: {error}") from error
                probes.left_out.append(f"The built-in prompt {prompt.name!r}: {error}.")
                continue
            if built_in and len(ids) > room:
                probes.left_out.append(f"The built-in prompt {prompt.name!r} was cut from {len(ids)} tokens to {room}.")
                ids = ids[:room]
            if problem := model.extent.token_problem(ids) or (source or model).extent.token_problem(ids):
                remedy = f"; {HOW_TO_SPLIT}" if len(ids) > room else ""
                raise InputError(f"{path}, {prompt.name}: the prompt {problem}{remedy}")
            if len(ids) > max_tokens:
                problem = f"has {len(ids)} tokens, more than this check's limit of {max_tokens}"
                remedy = f"add --max-tokens {len(ids)}, or {HOW_TO_SPLIT}"
                raise InputError(f"{path}, {prompt.name}: the prompt {problem}; {remedy}")
            probes.token_ids[prompt.name] = ids
            probes.identities.append(identity(prompt, rendered, ids))
    return probes


def plain_id_probes(model: ModelFiles, max_tokens: int) -> Probes:
    """Returns one prompt of plain ids, so that a file whose tokenizer cannot be run is still judged."""
    ids = spread_ids(model.extent.vocab_size, min(max_tokens, model.extent.context_length, _MOST_SPREAD_IDS))
    note = "The prompts' texts: no tokenizer could be run, so token ids spread over the vocabulary were used."
    return Probes([], left_out=[note]).with_ids({"spread ids": ids})


def open_tokenizer(model: ModelFiles, source: ModelFiles | None, stack: ExitStack) -> Tokenizer | None:
    owner = source or model
    try:
        if owner.gguf is None and (from_source := source_tokenizer(owner)):
            return from_source
    except UnsupportedError:
        if not model.gguf:
            raise
    if file := owner.gguf or model.gguf:
        from_file = stack.enter_context(closing(LlamaCppTokenizer(file)))
        if not from_file.vocabulary.is_empty:
            from_file.start()
            return from_file
    return None


def encode(prompt: Prompt, tokenizer: Tokenizer | None) -> tuple[str | None, list[int]]:
    """Returns the text that the tokenizer was given, and the ids."""
    if prompt.token_ids:
        return None, prompt.token_ids
    if tokenizer is None:
        raise InputError("the model has no tokenizer; give token_ids in a .jsonl file")
    text = render_chat(tokenizer.vocabulary, prompt) if prompt.messages else prompt.text or ""
    # A template writes its own BOS.
    return text, tokenizer.encode(text, add_special=not prompt.messages)


def identity(prompt: Prompt, rendered: str | None, token_ids: list[int]) -> dict[str, Any]:
    return {
        "name": prompt.name,
        "raw": prompt.raw,
        "raw_sha256": sha256_text(prompt.raw),
        "rendered": rendered,
        "rendered_sha256": None if rendered is None else sha256_text(rendered),
        "token_ids": token_ids,
        "token_ids_sha256": hashlib.sha256(np.asarray(token_ids, "<i8").data).hexdigest(),
    }


def spread_ids(vocab_size: int, length: int) -> list[int]:
    """Returns ids that cover the vocabulary evenly, in no simple order."""
    return [int(vocab_size * (index * _GOLDEN_RATIO % 1)) for index in range(1, length + 1)]
