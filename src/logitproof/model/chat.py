"""Turns a chat, with its tools and switches, into the text that a model's template makes of it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.model.template_sandbox import render_template
from logitproof.model.vocabulary import DEFAULT_TEMPLATE, Vocabulary

_USUAL_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "thinking"}
TOOL_TEMPLATE = "tool_use"


def render_chat(vocabulary: Vocabulary, chat: Prompt, template: str | None = None) -> str:
    """A chat that does not end with the assistant gets the opening of its reply."""
    template = template or _template_for(vocabulary, chat)
    *preferred, last = _variables(vocabulary, chat, template)
    for variables in preferred:
        with suppress(InputError):
            if _shows_the_parts(text := render_template(template, variables), variables["messages"]):
                return text
    return render_template(template, last)


def every_rendering(vocabulary: Vocabulary, chat: Prompt) -> Iterator[tuple[list[dict[str, Any]], str]]:
    """Yields the messages and their text, for each form of the chat that the template takes."""
    template = _template_for(vocabulary, chat)
    for variables in _variables(vocabulary, chat, template):
        with suppress(InputError):
            yield variables["messages"], render_template(template, variables)


def renderable_chats(vocabulary: Vocabulary, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, str]]:
    """Yields each chat with its text, unless the template refuses it, as some do one with a system message."""
    for prompt in prompts:
        if prompt.messages:
            with suppress(InputError):
                yield prompt, render_chat(vocabulary, prompt)


def _variables(vocabulary: Vocabulary, chat: Prompt, template: str) -> list[dict[str, Any]]:
    """Returns what transformers would give the template, for each form of the chat."""
    given = [message.as_given() for message in chat.messages or ()]
    for key in sorted({key for message in given for key in message} - _USUAL_KEYS):
        if not re.search(rf"\b{re.escape(key)}\b", template):
            raise InputError(f"a message has the key {key!r}, which the chat template does not read")
    named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown, "pad": vocabulary.padding}
    variables = {
        "add_generation_prompt": given[-1]["role"] != "assistant",
        "tools": chat.tools or None,
        "documents": None,
        **{f"{name}_token": vocabulary.text_of(token) for name, token in named.items()},
        **(chat.chat_template_kwargs or {}),
    }
    return [variables | {"messages": messages} for messages in _spellings(given)]


def in_openai_form(chat: Prompt) -> list[dict[str, Any]]:
    """Returns the messages as a server takes them, with the arguments of each call as JSON text."""
    return [_respelled(each.as_given(), parts_joined=False, arguments_as_text=True) for each in chat.messages or ()]


def _template_for(vocabulary: Vocabulary, chat: Prompt) -> str:
    """transformers and llama.cpp both turn to the template of this name when there are tools."""
    templates = vocabulary.templates
    if template := (chat.tools and templates.get(TOOL_TEMPLATE)) or templates.get(DEFAULT_TEMPLATE):
        return template
    raise InputError("the model has no chat template")


def _spellings(messages: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Returns the same chat in each form that some templates need, the most usual first.

    Templates differ on whether content may be a list of parts, and on whether a call's arguments are JSON text.
    """
    forms = [
        [_respelled(message, parts_joined=joined, arguments_as_text=as_text) for message in messages]
        for as_text in (False, True)
        for joined in (False, True)
    ]
    return [form for index, form in enumerate(forms) if form not in forms[:index]]


def _respelled(message: dict[str, Any], *, parts_joined: bool, arguments_as_text: bool) -> dict[str, Any]:
    content = message.get("content") or ""
    if parts_joined and isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    calls = [_with_arguments(call, arguments_as_text) for call in message.get("tool_calls") or ()]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": content} | ({"tool_calls": calls} if calls else {})


def _with_arguments(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_arguments(call["function"], as_text)}
    arguments = call.get("arguments")
    if as_text and isinstance(arguments, dict):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    if not as_text and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return call | {"arguments": json.loads(arguments)}
    return call


def _shows_the_parts(text: str, messages: list[dict[str, Any]]) -> bool:
    """A template that expects plain text prints a list as Python would, or drops it, and raises no error."""
    lists = [message["content"] for message in messages if isinstance(message["content"], list)]
    return all(str(parts) not in text and all(part["text"].strip() in text for part in parts) for parts in lists)
