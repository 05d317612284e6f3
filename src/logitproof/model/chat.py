"""Renders a chat template, in Jinja's sandbox because it comes from a model file."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from logitproof.errors import InputError
from logitproof.formats.prompts import Message, Prompt
from logitproof.model.vocabulary import Vocabulary

MAX_STEPS = 2_000_000
# Some templates print today's date, which would make a run depend on its day.
_TODAY = datetime(2025, 1, 1)


class _GenerationTag(Extension):
    """transformers' marker around the assistant's words; it changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_chat(vocabulary: Vocabulary, messages: Sequence[Message], **switches: bool) -> str:
    """A chat that does not end with the assistant gets the opening of its reply."""
    if vocabulary.chat_template is None:
        raise InputError("the model has no chat template")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown, "pad": vocabulary.padding}
    try:
        template = environment.from_string(vocabulary.chat_template)
        with _step_budget():
            text = template.render(
                messages=[message.model_dump() for message in messages],
                add_generation_prompt=messages[-1].role != "assistant",
                tools=None,
                documents=None,
                raise_exception=_raise,
                strftime_now=_TODAY.strftime,
                **switches,
                **{f"{name}_token": vocabulary.text_of(token) for name, token in named.items()},
            )
        if not text.encode():
            _raise("it renders nothing")
    except Exception as error:  # A template is a program and can raise anything.
        raise InputError(f"the chat template failed: {error}") from error
    return text


def renderable_chats(vocabulary: Vocabulary, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, str]]:
    """A template may refuse a chat, such as one with a system message."""
    for prompt in prompts:
        if prompt.messages:
            with suppress(InputError):
                yield prompt, render_chat(vocabulary, prompt.messages)


@contextmanager
def _step_budget() -> Iterator[None]:
    """The sandbox limits what a template can reach, but not how long it loops."""
    steps = itertools.count()

    def count(*_: Any) -> Any:
        if next(steps) > MAX_STEPS:
            _raise(f"it ran for more than {MAX_STEPS:,} steps")
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(previous)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
