"""Compares the prompts that a server makes of chats with those that transformers makes of them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from logitproof.engines.probes import tokenizer_probes
from logitproof.engines.servers.adapter import Rendering, Server
from logitproof.engines.servers.connection import ServerRefusal
from logitproof.errors import InputError
from logitproof.formats.prompts import Message, Prompt
from logitproof.model.chat import every_rendering, renderable_chats
from logitproof.model.vocabulary import Vocabulary
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.tokenizer.templates import Encode
from logitproof.verify.file.tokenizer.vocabularies import first_mismatch

_PLAIN_ROLES = {"system", "user", "assistant"}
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
_WORD = re.compile(r"\w+")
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
    server: Server,
    who: str,
    vocabularies: Sequence[Vocabulary],
    chats: Sequence[Prompt],
    remedy: str,
    encode: Encode | None = None,
) -> Differences:
    """Checks that the server follows the templates of any of the vocabularies. `who` names it in a sentence.

    A server that shows only a prompt's ids, or their count, is held to the ids that `encode` makes.
    """
    report, compared, right = Differences(), list[Rendering | ServerRefusal](), _RightPrompts(vocabularies, encode)
    for chat, text in renderable_chats(vocabularies[0], list(filter(server.takes_chat, chats))):
        if (found := _rendered(server, chat)) is None or (isinstance(found, list | int) and not encode):
            return Differences(not_checked=[f"{who} does not show the prompt that it makes of a chat."])
        compared.append(found)
        if right.include(found, chat):
            continue
        detail = f"{who} {right.difference(found, chat)}"
        if server.takes_chat_variables:
            is_rewritten = isinstance(found, str) and right.include(
                _rendered(server, _past_the_api(vocabularies[0], chat, text)), chat
            )
            excuse = "It runs the template correctly, but it rewrites the chat first."
        else:
            is_rewritten = not _is_plain(chat) and not right.has_lost_words(found, chat)
            excuse = "It is right on plain chats, and servers rewrite or refuse the other parts in ways of their own."
        if not is_rewritten:
            report.faults.clear()
            report.fail(finding("engine", "chat_template", detail, remedy=remedy))
            return report
        if not report.faults:
            send_text = "Where that matters, render the chat in the caller and send the text as a completion."
            report.warn(finding("engine", "chat_template", f"{detail} {excuse}", remedy=send_text))
    if not compared:
        report.skip(f"{who} was given no chat, because the template refuses all the built-in ones.")
    elif any(isinstance(each, int) for each in compared):
        report.skip(f"The text of the server's {len(compared)} chat prompts: it tells only their lengths.")
    elif not report.faults:
        report.summary.append(f"{who} renders {len(compared)} chats as transformers does.")
    if left_out := [repr(each.name) for each in chats if not server.takes_chat(each)]:
        report.skip(f"The chats {', '.join(left_out[:8])}: the server takes their switches or parts in its own way.")
    return report


def _rendered(server: Server, chat: Prompt) -> Rendering | ServerRefusal | None:
    try:
        return server.render(chat)
    except ServerRefusal as refusal:
        if refusal.is_temporary:
            raise
        return refusal


def _is_plain(chat: Prompt) -> bool:
    """Says whether the chat has only the usual roles and their texts, which every server takes as they are."""
    return not (chat.tools or chat.chat_template_kwargs) and all(
        each.role in _PLAIN_ROLES
        and each.as_given().keys() == {"role", "content"}
        and isinstance(each.content, str)
        and "</think>" not in each.content
        for each in chat.messages or ()
    )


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


@dataclass(frozen=True)
class _RightPrompts:
    """Holds what transformers makes of a chat, with any of the choices that are left to a server."""

    vocabularies: Sequence[Vocabulary]
    encode: Encode | None

    def include(self, found: Rendering | ServerRefusal | None, chat: Prompt) -> bool:
        if found is None or isinstance(found, ServerRefusal):
            return False
        if not isinstance(found, str):
            return any(found in (token_ids, len(token_ids)) for token_ids in self._ids(chat))
        found = self._comparable(found)
        return any(
            text == found
            or (_CLOCK in text and re.fullmatch(".{1,64}".join(map(re.escape, text.split(_CLOCK))), found))
            for text in map(self._comparable, self._texts(chat))
        )

    def difference(self, found: Rendering | ServerRefusal, chat: Prompt) -> str:
        if isinstance(found, ServerRefusal):
            return f"fails on the chat {chat.name!r}, which transformers renders: {in_one_line(found.said)}."
        if isinstance(found, int):
            return f"makes {found} tokens of the chat {chat.name!r}, and transformers {len(next(self._ids(chat)))}."
        actual, nearest = self._beside_the_nearest(found, chat)
        at, lost = first_mismatch(nearest, actual), len(nearest) - len(actual)
        if actual == nearest:
            return f"gives the right text of the chat {chat.name!r} other tokens than transformers does."
        if lost > 0 and actual[at:] == nearest[at + lost :]:
            # The two texts may agree on the first characters of the missing piece.
            at = next(x for x in range(at + 1) if actual[x:] == nearest[x + lost :])
            piece, has_system = nearest[at : at + lost], any(each.role == "system" for each in chat.messages or ())
            what = "the template's default system prompt, " if "system" in piece.lower() and not has_system else ""
            return f"leaves out {what}{piece[:_MOST_QUOTED]!r}, which transformers writes for the chat {chat.name!r}."
        around = slice(max(at - 20, 0), at + 40)
        return f"renders the chat {chat.name!r} with {actual[around]!r}, where transformers has {nearest[around]!r}."

    def has_lost_words(self, found: Rendering | ServerRefusal, chat: Prompt) -> bool:
        """Says whether the prompt lacks a word of a tool or a message. A server may drop the assistant's reasoning."""
        if isinstance(found, ServerRefusal | int):
            return False
        actual, nearest = (set(_WORD.findall(each)) for each in self._beside_the_nearest(found, chat))
        messages = [each.as_given() for each in chat.messages or ()]
        calls = [call.get("function", call).get("name") for each in messages for call in each.get("tool_calls") or ()]
        said = [each["content"] for each in messages if each["role"] != "assistant"]
        return not (nearest - actual).isdisjoint(_WORD.findall(str([chat.tools, calls, said])))

    def _beside_the_nearest(self, found: str | list[int], chat: Prompt) -> tuple[str, str]:
        spell = self.vocabularies[0].spell
        texts = self._texts(chat) if isinstance(found, str) else map(spell, self._ids(chat))
        actual = self._comparable(found if isinstance(found, str) else spell(found))
        return actual, max(map(self._comparable, texts), key=lambda text: first_mismatch(text, actual))

    def _texts(self, chat: Prompt) -> Iterator[str]:
        """Yields each right prompt, the likeliest first."""
        clocks: list[dict[str, Any]] = [{}, {"strftime_now": lambda _: _CLOCK}]
        given = chat.messages or []
        fewer = [Message(**each.model_dump(exclude_unset=True, exclude=_OTHER_NAMES_OF_REASONING)) for each in given]
        forms = [given] if fewer == given else [given, fewer]
        for vocabulary, clock, messages, switches in product(self.vocabularies, clocks, forms, _SWITCHES):
            variables = clock | switches | (chat.chat_template_kwargs or {})
            variant = replace(chat, messages=messages, chat_template_kwargs=variables)
            with suppress(InputError):
                yield from (text for _, text in every_rendering(vocabulary, variant))

    def _ids(self, chat: Prompt) -> Iterator[list[int]]:
        assert self.encode
        return (self.encode(text) for text in self._texts(chat) if _CLOCK not in text)

    def _comparable(self, text: str) -> str:
        """Removes the first BOS, which a server leaves to its tokenizer, and any date, which it may fill in itself."""
        first = self.vocabularies[0]
        return _DATE.sub("DATE", text.removeprefix(first.text_of(first.bos)))
