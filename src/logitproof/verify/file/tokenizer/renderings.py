"""Compares the prompts that a llama-server makes of chats with those that transformers makes of them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from itertools import product
from typing import Any

from logitproof.engines.probes import tokenizer_probes
from logitproof.engines.server_client import ServerClient, ServerRefusal
from logitproof.errors import InputError
from logitproof.formats.prompts import Message, Prompt
from logitproof.model.chat import every_rendering, renderable_chats
from logitproof.model.vocabulary import Vocabulary
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.tokenizer.vocabularies import first_mismatch

OTHER_ENGINE = "use a newer llama.cpp, or rewrite that part of the template in a way that both engines render alike."
_MOST_OWN_CHATS = 32
_MOST_QUOTED = 400
# The built-in chats spell reasoning in three ways. A server reads `reasoning_content`, and renames it for some models.
_OTHER_NAMES_OF_REASONING = {"reasoning", "thinking"}
_SWITCHES: list[dict[str, Any]] = [
    {},
    {"enable_thinking": True},
    {"enable_thinking": False},
    {"tools_in_user_message": False},
]
"""A server may set any of these by itself."""
_CLOCK = "\0"
"""What a template is told when it asks for the time. It then matches whatever the server wrote there."""
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")


def chats_to_ask(templates: Iterable[str], own: Sequence[Prompt]) -> list[Prompt]:
    """Returns the built-in chats and the first of the user's own, with only the parts that the templates know of."""
    text, chats = "".join(templates), []
    for chat in (*tokenizer_probes(), *[each for each in own if each.messages][:_MOST_OWN_CHATS]):
        # A server continues a chat that ends with the assistant, where transformers closes the turn.
        if not chat.messages or chat.messages[-1].role == "assistant" or (chat.tools and "tool" not in text):
            continue
        switches = {name: value for name, value in (chat.chat_template_kwargs or {}).items() if name in text}
        chats.append(replace(chat, chat_template_kwargs=switches))
    return chats


def compare_renderings(
    client: ServerClient, who: str, vocabularies: Sequence[Vocabulary], chats: Sequence[Prompt], remedy: str
) -> Differences:
    """Checks that the server follows the templates of any of the vocabularies. `who` names it in a sentence."""
    report, compared = Differences(), 0
    for chat, text in renderable_chats(vocabularies[0], chats):
        found = client.render(chat)
        if isinstance(found, ServerRefusal) and found.status == HTTPStatus.NOT_FOUND:
            return Differences(not_checked=[f"{who} is too old to show the prompt that it makes of a chat."])
        compared += 1
        if _is_expected(found, vocabularies, chat):
            continue
        detail = f"{who} {_difference(found, vocabularies, chat)}"
        if isinstance(found, str):
            found = client.render(_past_the_api(vocabularies[0], chat, text))
        if not _is_expected(found, vocabularies, chat):
            report.faults.clear()
            report.fail(finding("engine", "chat_template", detail, remedy=remedy))
            return report
        if not report.faults:
            detail += " It runs the template correctly, but it rewrites the chat first."
            send_text = "Where that matters, render the chat in the caller and send the text to /completion."
            report.warn(finding("engine", "chat_template", detail, remedy=send_text))
    if not compared:
        report.skip(f"{who} was given no chat, because the template refuses all the built-in ones.")
    elif not report.faults:
        report.summary.append(f"{who} renders {compared} chats as transformers does.")
    return report


def in_one_line(complaint: str) -> str:
    """Joins the lines of a template engine's message, without the rules and the arrow between them."""
    lines = (line.strip() for line in complaint.splitlines() if line.strip(" -^"))
    return " ".join(lines)[:_MOST_QUOTED].rstrip(".")


def _past_the_api(vocabulary: Vocabulary, chat: Prompt, text: str) -> Prompt:
    """Gives the messages that render as `text` as a variable, which reaches the template untouched by the server."""
    messages = next(messages for messages, each in every_rendering(vocabulary, chat) if each == text)
    # Newer servers keep earlier reasoning unless they are told nothing about it.
    variables = {"preserve_reasoning": None, **(chat.chat_template_kwargs or {}), "messages": messages}
    return replace(chat, chat_template_kwargs=variables)


def _expected(vocabularies: Sequence[Vocabulary], chat: Prompt) -> Iterator[str]:
    """Yields each right prompt, the likeliest first."""
    clocks: list[dict[str, Any]] = [{}, {"strftime_now": lambda _: _CLOCK}]
    given = chat.messages or []
    fewer = [Message(**each.model_dump(exclude_unset=True, exclude=_OTHER_NAMES_OF_REASONING)) for each in given]
    forms = [given] if fewer == given else [given, fewer]
    for vocabulary, clock, messages, switches in product(vocabularies, clocks, forms, _SWITCHES):
        variables = clock | switches | (chat.chat_template_kwargs or {})
        variant = replace(chat, messages=messages, chat_template_kwargs=variables)
        with suppress(InputError):
            yield from (_comparable(text, vocabulary) for _, text in every_rendering(vocabulary, variant))


def _is_expected(found: str | ServerRefusal, vocabularies: Sequence[Vocabulary], chat: Prompt) -> bool:
    if isinstance(found, ServerRefusal):
        return False
    found = _comparable(found, vocabularies[0])
    return any(
        text == found or (_CLOCK in text and re.fullmatch(".{1,64}".join(map(re.escape, text.split(_CLOCK))), found))
        for text in _expected(vocabularies, chat)
    )


def _comparable(text: str, vocabulary: Vocabulary) -> str:
    """Removes the first BOS, which a server leaves to its tokenizer, and any date, which it may fill in itself."""
    return _DATE.sub("DATE", text.removeprefix(vocabulary.text_of(vocabulary.bos)))


def _difference(found: str | ServerRefusal, vocabularies: Sequence[Vocabulary], chat: Prompt) -> str:
    if isinstance(found, ServerRefusal):
        return f"fails on the chat {chat.name!r}, which transformers renders: {in_one_line(found.said)}."
    actual = _comparable(found, vocabularies[0])
    nearest = max(_expected(vocabularies, chat), key=lambda text: first_mismatch(text, actual))
    at = first_mismatch(nearest, actual)
    around = slice(max(at - 20, 0), at + 40)
    return f"renders the chat {chat.name!r} with {actual[around]!r}, where transformers has {nearest[around]!r}."
