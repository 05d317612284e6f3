"""Turns prompts into the token ids that a check runs."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from logitproof.backends.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt, read_prompts
from logitproof.locations import PROMPTS
from logitproof.model.chat import render_chat
from logitproof.model.model import Model
from logitproof.model.tokenizer import Tokenizer, source_tokenizer
from logitproof.model.vocabulary import NO_VOCABULARY

DEFAULT_PROBES = PROMPTS / "probes.jsonl"
TOKENIZER_PROBES = PROMPTS / "tokenizer.jsonl"


@dataclass
class Probes:
    prompts: list[Prompt]
    token_ids: dict[str, list[int]] = field(default_factory=dict)
    """By the prompt's name."""
    left_out: list[str] = field(default_factory=list)
    """What was cut or skipped of the built-in probes."""

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids in self.token_ids.values())

    @property
    def described(self) -> str:
        count = len(self.token_ids)
        return f"{count} prompt{'s' * (count != 1)} ({self.tokens:,} tokens)"


def prompt_file(setting: str | None) -> Path:
    return DEFAULT_PROBES if setting is None else Path(setting).expanduser()


def load_probes(setting: str | None, model: Model, source: Model | None, max_tokens: int) -> Probes:
    """Built-in probes are cut to fit; a user's prompt that does not fit is refused."""
    path, built_in = prompt_file(setting), setting is None
    probes = Probes(read_prompts(path))
    room = min(max_tokens, model.spec.context_length, (source or model).spec.context_length)
    with ExitStack() as stack:
        needs_text = any(prompt.token_ids is None for prompt in probes.prompts)
        tokenizer = _tokenizer(model, source, stack) if needs_text else None
        for prompt in probes.prompts:
            try:
                ids = _encode(prompt, tokenizer)
            except InputError as error:
                if not (built_in and prompt.messages):
                    raise InputError(f"{path}, {prompt.name}: {error}") from error
                probes.left_out.append(f"Probe {prompt.name!r}: {error}.")
                continue
            if built_in and len(ids) > room:
                probes.left_out.append(f"Probe {prompt.name!r} was cut from {len(ids)} tokens to {room}.")
                ids = ids[:room]
            problem = model.spec.token_problem(ids) or (source or model).spec.token_problem(ids)
            if not problem and len(ids) > max_tokens:
                problem = f"has {len(ids)} tokens, more than this check's limit of {max_tokens}"
            if problem:
                raise InputError(f"{path}, {prompt.name}: the prompt {problem}")
            probes.token_ids[prompt.name] = ids
    return probes


def _tokenizer(model: Model, source: Model | None, stack: ExitStack) -> Tokenizer:
    checkpoint = source or (None if model.gguf else model)
    if checkpoint and (from_source := source_tokenizer(checkpoint)):
        return from_source
    if model.gguf:
        from_file = stack.enter_context(closing(LlamaCppTokenizer(model.gguf)))
        if from_file.vocabulary.kind not in (NO_VOCABULARY, "no_vocab"):
            from_file.start()
            return from_file
    raise InputError(f"{model.path}: the model has no tokenizer; give a .jsonl prompt file of token_ids")


def _encode(prompt: Prompt, tokenizer: Tokenizer | None) -> list[int]:
    if prompt.token_ids:
        return prompt.token_ids
    assert tokenizer
    if prompt.messages:
        # A template writes its own BOS.
        return tokenizer.encode(render_chat(tokenizer.vocabulary, prompt.messages), add_special=False)
    return tokenizer.encode(prompt.text or "", add_special=True)
