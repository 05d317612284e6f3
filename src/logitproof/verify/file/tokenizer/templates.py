"""Compares a GGUF's chat templates with its source's, by what they make of the same chats."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from jinja2 import UndefinedError

from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import TOOL_TEMPLATE, render_chat, renderable_chats
from logitproof.model.template_sandbox import ChatRefused, syntax_problem
from logitproof.model.vocabulary import DEFAULT_TEMPLATE, Vocabulary, template_key
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, FileFault, finding
from logitproof.verify.file.tokenizer.vocabularies import first_mismatch

Encode = Callable[[str], list[int]]


def compare_templates(
    wanted: Vocabulary, found: Vocabulary, chats: Sequence[Prompt], encode: Encode | None, known: Differences
) -> Differences:
    """Reports the faults of each template that are not yet `known`. The source's `encode` measures their cost."""
    differences, templates = Differences(), wanted.templates
    for name in sorted(found.templates.keys() - templates.keys()):
        if name == TOOL_TEMPLATE and wanted.chat_template:
            # llama.cpp turns to this one for a chat with tools, where the source uses its only one.
            differences.add(_compare(name, wanted.chat_template, wanted, found, chats, encode))
        else:
            differences.skip(f"The file's {template_key(name)}: the source has no such template.")
    for name, template in templates.items():
        differences.add(_compare(name, template, wanted, found, chats, encode))
    if templates and not differences.faults:
        differences.faults += _with_another_eos(wanted, found, chats)
    # One wrong key shows both in where generation stops and in what the template writes.
    differences.faults = [each for each in differences.faults if not known.failed(each.finding.cause)]
    return differences


def broken_templates(vocabulary: Vocabulary, chats: Sequence[Prompt]) -> Iterator[FileFault]:
    """Finds templates that do not parse or that fail on every chat. Refusing a chat in its own words is no failure."""
    for name, template in vocabulary.templates.items():
        key = template_key(name)
        remedy = f"Copy the model's own template into {key}, or convert again."
        if problem := syntax_problem(template):
            yield FileFault(finding("file", "chat_template", f"{key} does not parse: {problem}", remedy=remedy))
        elif name == DEFAULT_TEMPLATE and (failure := _failure_on_all(vocabulary, template, chats)):
            # A few templates expect the caller to give them a variable of their own.
            needs_a_variable = isinstance(failure.__cause__, UndefinedError)
            found = finding("file", "chat_template", f"On every built-in chat, {failure}.", remedy=remedy)
            yield FileFault(found, warning=needs_a_variable)


def _failure_on_all(vocabulary: Vocabulary, template: str, chats: Sequence[Prompt]) -> InputError | None:
    failures = []
    for chat in chats:
        try:
            with suppress(ChatRefused):
                render_chat(vocabulary, chat, template)
            return None
        except InputError as error:
            failures.append(error)
    return next(iter(failures), None)


def _compare(
    name: str, template: str, wanted: Vocabulary, found: Vocabulary, chats: Sequence[Prompt], encode: Encode | None
) -> Differences:
    differences, key, theirs = Differences(), template_key(name), found.templates.get(name)
    remedy = f"Copy the source's template into {key}." if name in wanted.templates else key_remedy({key: None})
    if theirs is None:
        differences.fail(finding("file", "chat_template", f"The file lacks the source's {key}.", remedy=remedy))
    if theirs in (None, template):
        return differences
    rendered, unrendered = 0, []
    for chat in (each for each in chats if each.messages and (each.tools or name != TOOL_TEMPLATE)):
        try:
            expected = render_chat(wanted, chat, template)
        except InputError as error:
            if not isinstance(error, ChatRefused):
                unrendered.append(chat.name)
            continue
        rendered += 1
        for cause, detail, actual in _chat_differences(wanted, chat, expected, theirs or ""):
            if not differences.failed(cause):
                fault = finding("file", cause, f"On the chat {chat.name!r}, {key} {detail}.", remedy=remedy)
                differences.fail(fault, (encode(expected), encode(actual)) if encode and actual else None)
    if unrendered or not rendered:
        failing = f"fails on the chat {unrendered[0]!r}" if unrendered else "refuses every built-in chat"
        differences.inconclusive(f"{key}: its text is not the source's, which {failing}.")
    elif not differences.faults:
        differences.skip(f"{key} beyond {rendered} chats: they render alike, but its text is not the source's.")
    return differences


def _chat_differences(wanted: Vocabulary, chat: Prompt, expected: str, template: str) -> Iterator[tuple[str, str, str]]:
    """Yields the cause, the difference in words, and what the file's template renders."""
    try:
        # With the source's tokens, so that a wrong BOS is not reported a second time here.
        actual = render_chat(wanted, chat, template)
    except InputError as error:
        yield "chat_template", f"works in the source, but in the file {error}", ""
        return
    bos = wanted.text_of(wanted.bos)
    if bos and (bos + expected == actual or expected == bos + actual):
        yield "bos", _both(expected, actual), actual
    elif actual != expected:
        yield "chat_template", _both(expected, actual), actual


def _with_another_eos(wanted: Vocabulary, found: Vocabulary, chats: Sequence[Prompt]) -> Iterator[FileFault]:
    """Finds a file whose EOS is another of the source's stop tokens, if the template writes that token."""
    if wanted.eos in (None, found.eos):
        return
    ours, theirs = (renderable_chats(each, chats) for each in (wanted, wanted.model_copy(update={"eos": found.eos})))
    for (chat, expected), (_, actual) in zip(ours, theirs, strict=False):
        if actual != expected:
            detail = f"The template writes the file's EOS, so on the chat {chat.name!r} it {_both(expected, actual)}."
            # The file's own EOS may be one of the source's stop tokens, and then another key must keep it.
            changes = found.keys_to_stop_at(wanted.stop_tokens)
            yield FileFault(finding("file", "eos", detail, remedy=key_remedy(changes)))
            return


def _both(expected: str, actual: str) -> str:
    at = first_mismatch(expected, actual)
    around = slice(max(at - 10, 0), at + 30)
    return f"renders {actual[around]!r} in the file and {expected[around]!r} in the source"
